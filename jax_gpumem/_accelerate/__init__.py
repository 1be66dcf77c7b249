"""Moves the products of a traced function, and the work that fuses into them, to our ops."""
