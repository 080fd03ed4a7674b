"""Building a corpus: preprocess each batch, deduplicate and split over all hashes, then write the shards."""
