"""The data-movement kernels: each function takes arrays and stages the launches for them."""
