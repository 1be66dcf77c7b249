"""A decoder's rotary embeddings and its writes to the caches, as one launch."""
