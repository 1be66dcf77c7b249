"""`cuda_kernel`: a user's own CUDA source as a jittable function."""
