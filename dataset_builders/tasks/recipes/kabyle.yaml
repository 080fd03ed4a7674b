# Kabyle instruction tasks, about a fifth of them English and French replay. Give the corpus with --corpus.
title: Kabyle instruction tasks
description: Questions written from templates, whose answers are real Kabyle text.
lang: kab

tasks:
  - {kind: translation, language: eng, rows: 5000}
  - {kind: translation, language: fra, rows: 5000}
  - {kind: spelling, rows: 3000}
  - {kind: continuation, rows: 3000}
  - {kind: what-is, rows: 2500}
  - kind: conjugation
    rows: 1500
    source:
      name: verb-tables
      location: boffire/kabyle-verbs
      config: lemmatizer
      licence: cc-by-4.0
      credit: boffire
    verb: infinitif
  - kind: definitions
    rows: 1000
    source: {name: verb-meanings, location: boffire/kabyle-verbs, config: conjugation-tables, licence: cc-by-4.0, credit: boffire}
    word: name
    definition: translation
    language: fra

  # People wrote these, so no model's terms of use come with them.
  - kind: replay
    language: eng
    rows: 3500
    source: &aya
      name: aya
      location: CohereLabs/aya_dataset
      config: default
      files: "data/train-*"
      licence: apache-2.0
      credit: The Aya dataset, by Cohere Labs and its contributors
    where: {language_code: eng}
    instruction: inputs
    output: targets
  - kind: replay
    language: fra
    rows: 1500
    source: *aya
    where: {language_code: fra}
    instruction: inputs
    output: targets
