"""Tokenizers and models that start from nothing."""
