"""Scores for tokenizers and models."""
