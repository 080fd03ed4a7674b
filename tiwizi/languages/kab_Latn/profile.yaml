code: kab_Latn
name: Kabyle
aliases: [kab, taqbaylit]
letters: abcčdḍeɛfgǧɣhḥijklmnopqrṛsṣtṭuvwxyzẓ
special_letters: ɣɛḍḥṛṣṭẓčǧ

# Greek, Cyrillic and phonetic letters, and the Symbol font's private code points.
lookalikes:
  {ε: ɛ, ϵ: ɛ, ԑ: ɛ, є: ɛ, Σ: Ɛ, Ԑ: Ɛ, Є: Ɛ, γ: ɣ, ɤ: ɣ, Γ: Ɣ, Г: Ɣ, Ґ: Ɣ, "\uf065": ɛ, "\uf067": ɣ, "\uf053": Ɛ}

rules:
  # Word draws its bullets from private code points, which would get the line rejected as garbled.
  - {when: '[\uf076\uf0a7\uf0b7\uf0d8\uf0fc]', find: '(?m:^)[\uf076\uf0a7\uf0b7\uf0d8\uf0fc](?= )', replace: •}

  # A dot typed twice, or as an arrow below.
  - {when: '\u0323', find: '(?<=[ḍḥṛṣṭẓḌḤṚṢṬẒ])\u0323+', replace: ''}
  - {when: '\u034e', find: '(?<=[dhrstzDHRSTZ])\u034e', replace: "\u0323"}

  # Alone, γ is a symbol, unless it is the clitic of a chain in native letters. So is ∑ before a variable.
  - when: γ
    find: '(?<![\p{L}\p{N}])γ(?:(?=-[a-nq-uw-zčḍɛǧɣḥṛṣṭẓ]+\b)|(?<=\b[A-Za-nq-uw-zčḍɛǧɣḥṛṣṭẓ]{1,40}-γ)\b)'
    replace: ɣ
  - {when: ∑, find: '∑(?:(?=\p{Latin}{2})|(?<=\p{Latin}{2}∑))', replace: Ɛ}

  # Turkish has ğ only after a vowel and never twice, and has no q, w or x. A word that could be either
  # language is Turkish if it has a Turkish letter, or a common Turkish stem or suffix.
  - when: '[ğĞ]'
    find: '[ğĞ]'
    table: {ğ: ǧ, Ğ: Ǧ}
    unless: |-
      (?xi: (?<!\p{L}) (?=\p{L}{0,40}ğ) (?!\p{L}*(?:[qwxčḍɛǧɣḥṛṣṭẓ]|(?<![aeiuoöüâîû]|(?-i:[ıİI]))ğ))
        (?= \p{L}*(?:[opvçşöüâîû]|(?-i:[ıİ])|[dtlzns][iu]ğ[iu]|[ae]c[ae]ğ|[bdlmnrktsy]eği|ğl[ae]r|(?:dağ|tuğ)\b|ğrul)
          | [bdsy]ağ | ağ(?:\b|a\b|a[bclnr]|d|lam|r) | eğ[eilmr] | [bdy]eğ[eimn] | meğer | iğn | [cdy]iğ[ei]
          | niğd | uğ[lru] | [bkmt]uğ(?:[abcdlu]) | [km]ağ[aid] )
        \p{L}+ )

  # ţ is an older spelling of tt, or of t at the end of a word. Romanian words keep theirs.
  - when: &t_cedilla '[ţțƫŢȚ]'
    unless: &romanian '(?i:(?<!\p{L})\p{L}*[ăşșopv]\p{L}*)'
    find: '[ţțƫŢȚ](?:(?<=[tT].)|(?<=\p{L}[^\P{L}ţțƫŢȚ].)(?!\p{L}))'
    table: {ţ: t, ț: t, ƫ: t, Ţ: T, Ț: T}
  - {when: '[ŢȚ]', unless: *romanian, find: '[ŢȚ](?:[ŢȚT]|(?=\p{Lu})|(?<=\p{Lu}-?.))', replace: TT}
  - {when: '[ŢȚ]', unless: *romanian, find: '[ŢȚ][ţțƫt]?', replace: Tt}
  - {when: *t_cedilla, unless: *romanian, find: '[ţțƫ][ţțƫt]?', replace: tt}

  # & stands for ɛ in a word of native letters, but not in R&D, rock&roll, a query or an HTML entity.
  - when: '\p{L}&|&\p{L}'
    unless: '&(?:amp|[lg]t|[lr]aquo|[nm]dash|hellip|[a-z]+(?:acute|grave|circ|uml|cedil))\b|(?<![\w&])[\w&]++=|&&+'
    find: |-
      (?x: & (?<=(?<![\w&=])[A-ZČḌƐǦƔḤṚṢṬẒ]?[&a-nq-uw-zčḍɛǧɣḥṛṣṭẓ]{1,40})
        (?=[&a-nq-uw-zčḍɛǧɣḥṛṣṭẓ]{0,40}(?![\w&]))
        (?:(?<=\p{L}{2}&)|(?=\p{L}{2})|(?<=\p{Ll}&)(?=[aiu]\b)) )
    replace: ɛ

clitics:
  before: [d, id, t, tt, ten, tent, k, kem, ken, kent, m, s, as, ak, am, iyi, yi, ɣ, aɣ, aneɣ, sen, sent, asen, asent, wen, awen, akent, n]
  after: [
    # direction
    d, id, dd, n, in,
    # direct object
    iyi, yi, k, ik, kem, ikem, t, it, tt, itt, ken, iken, kent, ikent, ten, iten, tent, itent,
    # indirect object
    ak, yak, am, yam, as, yas, aɣ, yaɣ, aneɣ, yaneɣ, awen, yawen, akent, yakent, awent, asen, yasen, asent, yasent,
    # possession, and objects of prepositions
    i, iw, inu, inek, im, inem, is, ines, m, s, ɣ, nneɣ, nteɣ, nwen, nkent, nsen, nsent, wen, sen, sent, tneɣ, twen, tsen, tsent,
    # demonstratives
    a, agi, ayi, nni, nniḍen, nneḍen, inna, ihin,
  ]

chat_spelling: {ɣ: gh, ɛ: "3", c: ch, č: ch, ǧ: j, ḍ: d, ḥ: h, ṛ: r, ṣ: s, ṭ: t, ẓ: z}

relatives:
  shi_Latn: {log_prior: 1.4}
  taq_Latn: {shared_fraction: 0.25, log_prior: -1}
  rif_Latn: {shared_fraction: 0.2, log_prior: -2}

# Model-written.
example_prompts:
  - Azul, amek tettiliḍ?
  - D acu i d tiwizi?
  - Ḥku-yi-d tamacahut.
  - Anida tezdeɣḍ?

# Model-written.
labels:
  message: Izen
  send: Azen
  stop: Ḥbes
  retry: Ales
  clear: Sfeḍ
  undo_clear: Err-d
  capitals: Isekkilen imeqqranen
  settings: Iɣewwaṛen
  system_prompt: Tinaḍin n unagraw
  temperature: Taẓɣelt
  repeat_penalty: Asenqes n wallus
  max_tokens: Teɣzi tafellayt
  waiting: Ṛǧu tamudemt…
  reading: Taɣuri…
  stopped: Yeḥbes.
  failed: Teḍra-d tuccḍa. Ɛreḍ tikkelt-nniḍen.
  empty_reply: Ulac tiririt. Ɛreḍ tikkelt-nniḍen.
  length_limit: Tiririt tewweḍ ɣer talast n teɣzi.
  out_of_context: Tamudemt ur tezmir ara ad tẓer iznan-a tura.
  busy: "Ur yettwazen ara: aṭas n medden i yettṛaǧun. Ɛreḍ ticki."
  message_too_long: "Ur yettwazen ara: izen ɣezzif aṭas. Kkes {count} n yisekkilen."
  system_prompt_too_long: "Ur yettwazen ara: tinaḍin n unagraw, deg Yiɣewwaṛen, ɣezzifit aṭas. Kkes {count} n yisekkilen."
  introduction_assistant: Tamudemt n tutlayt i teqbaylit. Tezmer ad tecceḍ, ihi senqed ayen yesɛan azal.
  introduction_base: Tamudemt tazadurt, mačči d amalal. Tettkemmil kan aḍris i d-turiḍ.
  introduction_scratch: Tamudemt tamecṭuḥt, mačči d amalal. Ur tessin ara tidet, tettaru kan izen i izemren ad d-yeḍfer.
