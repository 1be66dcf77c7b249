"""The JAX primitives: shapes, transforms, choice of implementation and lowering."""
