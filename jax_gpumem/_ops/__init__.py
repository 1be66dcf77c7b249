"""The public ops: each checks its arguments and hands its products to a primitive."""
