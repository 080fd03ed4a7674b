# Prompts for any language (model-written). A language adds its own in its directory's tasks.yaml.
# {language} is the English name of the answer's language, and {other} that of the other one.
prompts:
  translation-from:
    - "Translate into {language}: {text}"
    - "How do you say this in {language}?\n\n{text}"
  translation-to:
    - "Translate from {other} into {language}: {text}"
    - "{text}\n\nWhat does this mean in {language}?"
  spelling:
    - "Write this in standard {language} spelling: {text}"
  continuation:
    - "Continue this text in {language}:\n\n{text}"
  what-is:
    - "Tell me about {title}, in {language}."
  conjugation:
    - "Conjugate the {language} verb “{verb}” ({tense})."
  definitions:
    - "Explain the word “{word}” in {language}."
  definitions-in:
    - "What does the {other} word “{word}” mean? Answer in {language}."
