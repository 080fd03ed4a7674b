"""One character model per language, used by font decoding, dehyphenation and language identification."""
