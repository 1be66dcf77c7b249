"""copy and transpose on Mosaic GPU."""
