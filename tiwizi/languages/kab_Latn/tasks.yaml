# The wording of `tiwizi instruct`, used beside its English prompts. Model-written: no native speaker has checked it.
prompts:
  translation-from:
    - "Suqel ɣer teqbaylit: {text}"
    - "Suqel-d tafyirt-a ɣer teqbaylit:\n\n{text}"
    - "Amek i d-neqqar aya s teqbaylit? {text}"
    - "{text}\n\nIni-t-id s teqbaylit."
  translation-from-fra:
    - "Traduis en kabyle : {text}"
    - "Comment dit-on cela en kabyle ?\n\n{text}"
  translation-to-eng:
    - "Suqel ɣer teglizit: {text}"
    - "Suqel-d tafyirt-a ɣer teglizit:\n\n{text}"
    - "{text}\n\nIni-t-id s teglizit."
  translation-to-fra:
    - "Suqel ɣer tefransist: {text}"
    - "{text}\n\nIni-t-id s tefransist."
    - "Traduis du kabyle en français : {text}"
    - "Que veut dire cette phrase kabyle ?\n\n{text}"
  spelling:
    - "Seɣti tira n tefyirt-a: {text}"
    - "Aru-d aya akken iwata s teqbaylit:\n\n{text}"
    - "{text}\n\nSeɣti-d tuccḍiwin n tira."
    - "Écris ceci en orthographe kabyle standard : {text}"
  continuation:
    - "Kemmel aḍris-a:\n\n{text}"
    - "{text}\n\nKemmel-d ayen i d-iḍefren."
    - "Aru-d akemmel n uḍris-a:\n\n{text}"
    - "Continue ce texte en kabyle :\n\n{text}"
  what-is:
    - "D acu i d {title}?"
    - "D acu i tessneḍ ɣef {title}?"
    - "Mmeslay-iyi-d ɣef {title}."
    - "Fk-iyi-d kra n yisallen ɣef {title}."
  conjugation:
    - "Sefti amyag «{verb}» ({tense})."
    - "Fk-d taseftit n umyag «{verb}»: {tense}."
    - "Amek i yetteftay umyag «{verb}» ({tense})?"
  definitions:
    - "D acu i d anamek n wawal «{word}»?"
    - "Segzi-d awal «{word}»."
  definitions-in-fra:
    - "D acu i d anamek n wawal «{word}» s tefransist?"
    - "Que veut dire « {word} » en kabyle ? Réponds en français."
    - "Donne le sens du mot kabyle « {word} »."

# The codes of boffire/kabyle-verbs. Forms are listed in this order of persons.
labels:
  1s: nekk
  2s: kečč / kemm
  2s_m: kečč
  2s_f: kemm
  3s_m: netta
  3s_f: nettat
  1p: nekkni
  2p: kunwi / kunemti
  2p_m: kunwi
  2p_f: kunemti
  3p_m: nutni
  3p_f: nutenti
  participe: amaɣun
  aoriste: urmir
  aoriste intensif: urmir ussid
  prétérit: izri
  prétérit négatif: izri ibaw
  impératif: anaḍ
  impératif intensif: anaḍ ussid
  participe aoriste: amaɣun n wurmir
  participe aoriste intensif: amaɣun n wurmir ussid
  participe aoriste intensif négatif: amaɣun ibaw n wurmir ussid
  participe prétérit: amaɣun n yizri
  participe prétérit négatif: amaɣun ibaw n yizri
