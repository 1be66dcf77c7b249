"""Thin products of the same rows, such as a decoder's query, key and value, as one launch."""
