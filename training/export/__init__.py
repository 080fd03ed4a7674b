"""From a trained model to verified GGUF files, and from those to a Space."""
