"""The benchmark: `python -m jax_gpumem.bench`. Only its command line is public."""
