# What is known of Kabyle fonts that predate Unicode. It only tips the scales: each font's key is solved from
# its own pictures and words. The tables are model-labelled, from glyphs and word lists.

# Keystroke -> letter. An arrow puts a mark on the next letter.
encodings:
  common:
    {$: ɣ, £: Ɣ, v: ḍ, V: Ḍ, ê: ḥ, Ë: Ḥ, î: ṭ, Ï: Ṭ, ô: ṛ, Ö: Ṛ, û: ṣ, Ü: Ṣ, é: ẓ, è: Ẓ, ç: č, o: ǧ, O: Ǧ,
     p: ţ, P: Ţ, â: ɛ, Ä: Ɛ}
  amazigh:
    {ù: ɣ, $: Ɣ, v: ḍ, V: Ḍ, ê: ḥ, Ë: Ḥ, î: ṭ, Ï: Ṭ, ô: ṛ, Ö: Ṛ, û: ṣ, Ü: Ṣ, é: ẓ, è: Ẓ, ç: č, o: ǧ, O: Ǧ,
     p: ţ, P: Ţ, â: ɛ}
  tayma: {ù: ɣ, £: Ɣ, ô: ḍ, û: ḥ, Û: Ḥ, §: ṭ, µ: ɛ, ê: ṛ, Ê: Ṛ, á: č, Á: Č, â: ẓ, Â: Ẓ, ú: ǧ, î: ṣ, ñ: ţ}
  amaz: {à: ɣ, ½: Ɣ, ²: ɛ, ³: Ɛ, ©: č, Þ: ǧ, ¥: "→\u0323", â: "→\u0327"}
  humanist: {Ä: ɣ, Ñ: ḍ, ê: ḥ, é: ṭ, Ç: ɛ, Ú: Ɣ}

# What writers type, in any font, when they lack a letter.
stand_ins: {"&": ɛ, â: ɛ, ∑: Ɛ}

# Letters of older spellings, which old fonts have beside the profile's special letters.
older_letters: ţ

# A word that is not found is also looked up with these changes.
also_spelt: {ţ: [tt, t], ṛ: [r], ṣ: [s], v: [b], ğ: [ǧ]}

# Other languages that Kabyle books quote.
quoted_languages: [fra_Latn, eng_Latn]

# Frequent words that no font disguises. They tell Kabyle from French before any statistics are loaded.
telltale_words: [ad, ara, ur, deg, seg, akken, ayen, akk, kan, nni, yiwen, yiwet, wid, acu, ulac, kra, mazal, yella, tura, amek, maca]
