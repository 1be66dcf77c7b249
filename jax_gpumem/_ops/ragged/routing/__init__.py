"""The moves of an expert layer's rows, from their tokens to the order of an `argsort`, and back."""
