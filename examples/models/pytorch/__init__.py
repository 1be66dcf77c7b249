"""The models as an expert writes them in PyTorch. Each is built from its flax twin's variables."""
