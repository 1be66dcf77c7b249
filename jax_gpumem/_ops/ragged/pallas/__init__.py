"""The ragged products on Mosaic GPU."""
