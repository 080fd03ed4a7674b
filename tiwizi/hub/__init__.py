"""The Hugging Face Hub: `access` reads from it and `publish` writes to it."""
