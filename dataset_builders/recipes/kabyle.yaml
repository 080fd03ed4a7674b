# The merged Kabyle corpus. Licenses and columns of the Hub datasets are second-hand: the build checks each
# column, and takes a card's license if it is stricter than the one stated here.
# Between equally licensed copies of a text, the higher trust wins: first-hand sources, which name the author.
title: Kabyle corpus
description: Public Kabyle text from many sources, merged, with the source and the licence of each row.
lang: kab

sources:
  - name: tatoeba
    location: https://downloads.tatoeba.org/exports/per_language/
    files:
      - kab/kab_sentences_detailed.tsv.bz2
      - kab/kab-eng_links.tsv.bz2
      - kab/kab-fra_links.tsv.bz2
      - eng/eng_sentences.tsv.bz2
      - fra/fra_sentences.tsv.bz2
    licence: cc-by-2.0-fr
    credit: Tatoeba contributors (https://tatoeba.org), named on each row
    trust: 95
  - name: wikipedia
    location: https://dumps.wikimedia.org/kabwiki/latest/kabwiki-latest-pages-articles.xml.bz2
    licence: cc-by-sa-4.0
    credit: Contributors to the Kabyle Wikipedia, linked on each row
    trust: 85
  # Your own download from Mozilla Data Collective, whose terms forbid hosting it again.
  - name: common-voice
    location: common-voice
    optional: true
    licence: cc0-1.0
    publish: false
    credit: Mozilla Common Voice contributors
    trust: 80

  # These three are the shuffled lines of books and theses.
  - name: imsidag-ummto
    location: Imsidag-community/kabyle-corpus-ummto
    column: text
    document_column: folder
    order_column: line_no
    licence: cc-by-sa-4.0
    credit: Imsidag community, from works of the University of Tizi Ouzou
  - name: imsidag-ubouira
    location: Imsidag-community/kabyle-corpus-ubouira
    column: text
    document_column: folder
    order_column: line_no
    licence: cc-by-sa-4.0
    credit: Imsidag community, from works of the University of Bouira
  - name: imsidag-hca
    location: Imsidag-community/kabyle-corpus-hca
    column: text
    document_column: folder
    order_column: line_no
    licence: cc-by-sa-4.0
    credit: Imsidag community, from publications of the Haut Commissariat à l'Amazighité
    trust: 60
  - name: imsidag-raw-text
    location: Imsidag-community/kabyle-raw-text
    column: text
    licence: unknown
    credit: Imsidag community
    trust: 40
  - name: imsidag-mono
    location: Imsidag-community/kabyle-datasets-mono
    column: text
    licence: cc-by-3.0
    credit: Imsidag community
    trust: 60
  # Its card says MIT, which its maker could not grant for Tatoeba's sentences.
  - name: tatoeba-cleaned
    location: taqbaylit/tatoeba-kabyle-mono-cleaned
    continuous: false
    licence: cc-by-2.0-fr
    credit: Tatoeba contributors; cleaned by boffire
    trust: 75
  - name: wikipedia-2023
    location: wikimedia/wikipedia
    config: 20231101.kab
    column: text
    document_column: title
    licence: cc-by-sa-4.0
    credit: Contributors to the Kabyle Wikipedia, linked on each row
    trust: 70
  - name: fineweb-2
    location: HuggingFaceFW/fineweb-2
    config: kab_Latn
    column: text
    credit: FineWeb2 by Hugging Face, from Common Crawl; each row links its page
    trust: 30
  - name: glotcc
    location: cis-lmu/GlotCC-V1
    config: kab-Latn
    column: content
    licence: cc0-1.0
    credit: GlotCC by CIS at LMU Munich, from Common Crawl
    trust: 25
  - name: tales
    location: taqbaylit/timucuha-kabyle-tales
    column: kabyle
    licence: cc-by-nc-4.0
    credit: boffire
    trust: 70

  - name: tatoeba-english
    location: taqbaylit/tatoeba-en-kab
    column: translation.kab
    licence: cc-by-2.0-fr
    credit: Tatoeba contributors; paired by boffire
    trust: 75
  - name: translation-memory
    location: boffire/kabyle-english-TM
    column: target
    translation_column: source
    translation_language: eng
    licence: cc-by-4.0
    credit: boffire
    trust: 55
  - name: translatewiki
    location: boffire/kabyle-english-translatewiki
    column: translation.kab
    licence: cc-by-3.0
    credit: Translators at translatewiki.net; gathered by boffire
    trust: 60
  - name: nllb
    location: Imsidag-community/nllb_en_kab
    column: kabyle
    translation_column: english
    licence: cc-by-nc-4.0
    credit: Mined by Meta's NLLB team; filtered by the Imsidag community
    trust: 10
  - name: verbs
    location: boffire/kabyle-verbs
    config: lemmatizer
    column: form
    single_words: true
    licence: cc-by-4.0
    credit: boffire
    trust: 45

  # The licenses on these cards are the uploaders' tags on other people's books.
  - name: ayamun-books
    location: taqbaylit/ayamun-pdfs
    files: "*.pdf"
    format: pdf
    licence: unknown
    credit: The books' authors; published by Ayamun, gathered by boffire
    trust: 45
  - name: bouira-theses
    location: taqbaylit/bouira
    files: "*.pdf"
    format: pdf
    licence: unknown
    credit: Students of the University of Bouira; gathered by boffire
    trust: 35
  - name: adlis-books
    location: taqbaylit/adlis-pdfs
    files: "*.pdf"
    format: pdf
    licence: unknown
    credit: The books' authors; gathered by boffire
    trust: 45

evaluation_sets:
  - name: flores-200
    location: https://dl.fbaipublicfiles.com/nllb/flores200_dataset.tar.gz
    files: [kab_Latn.dev, kab_Latn.devtest]
    licence: cc-by-sa-4.0
  - name: sib-200
    location: Davlan/sib200
    config: kab_Latn
    files: "*.tsv"
    licence: cc-by-sa-4.0
  - name: tatoeba-tests
    location: https://raw.githubusercontent.com/Helsinki-NLP/OPUS-MT-testsets/master/testsets/
    files: [eng-kab/tatoeba-test-v2021-08-07.kab, fra-kab/tatoeba-test-v2021-08-07.kab]
    licence: cc-by-2.0-fr

known_limits:
  - Short sentences from Tatoeba, many of them variants of one another, are the largest kind of row.
  - The config `words` is single conjugated forms, from a source that does not mark ṛ.
  - The pairs of `nllb` were mined by a model, and many are not translations of each other.
  - Text from PDFs and from the web may keep errors of extraction. Spelling varies between writers and decades.
