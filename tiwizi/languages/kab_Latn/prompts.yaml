# Each key replaces the same key of dataset_builders/synthetic/prompts.yaml. Model-written.

guidance: |-
  Write the Kabyle (Taqbaylit) of Algeria as a native speaker would, not as a translator, and not another Berber language.
  Use its standard Latin spelling, with č ḍ ɛ ǧ ɣ ḥ ṛ ṣ ṭ ẓ, and hyphens before or after clitics (axxam-is, ad d-yas).
  Use no Tifinagh, no Greek letter for ɛ or ɣ, and no chat spelling such as gh or 3.
  Prefer an everyday word, even a loanword, to a coined one. Use names and places that its speakers know.

# For cost estimates. Measured with Qwen's tokenizer.
tokens_per_word: 2.8
