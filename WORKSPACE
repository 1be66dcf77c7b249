workspace(name = "jax_gpumem")

load("//:tools/repositories.bzl", "local_repositories")

local_repositories()
