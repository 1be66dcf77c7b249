"""Rotary embeddings and norms of each head: in their projection's kernel, or in place."""
