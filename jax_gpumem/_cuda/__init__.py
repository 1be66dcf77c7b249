"""The CUDA implementation: plans, kernel source, compiler and launch."""
