"""Reads scanned pages on a CPU, without torch.

1. `pages` deskews a page image and finds its lines, with Tesseract's layout analysis;
2. `network` gives each line's character probabilities, and `decoding` turns them into words;
3. `scans` selects the pages of a book that need OCR, and returns their lines with confidences.

`training` fits the network to the synthetic scans of `rendering`. Only `training` imports torch.
"""
