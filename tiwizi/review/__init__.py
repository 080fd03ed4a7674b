"""`tiwizi review`: a local page on which a speaker checks a corpus or an instruction release.

`rows` loads and searches the release, `books` finds its PDFs, and `page` serves both and saves each decision
through `tiwizi.decisions`.
"""
