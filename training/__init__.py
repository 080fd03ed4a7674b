"""From a dataset to tokenizers, models and GGUF files."""
