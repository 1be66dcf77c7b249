"""What every op shares. Nothing here names a family of ops."""
