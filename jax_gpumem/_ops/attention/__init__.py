"""Attention: two chained products with a softmax between them."""
