"""Rotary embeddings: in the kernel of their projection, or as one pass in place."""
