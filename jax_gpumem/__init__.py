"""Matrix products for JAX on NVIDIA's async-copy, TMA and cluster machinery."""

from jax_gpumem._cuda import launcher as _launcher
from jax_gpumem._cuda.config import GemmConfig
from jax_gpumem._errors import UnsupportedError
from jax_gpumem._explain import explain
from jax_gpumem._ops.dot_general import dot_general
from jax_gpumem._ops.einsum import einsum
from jax_gpumem._ops.matmul import matmul
from jax_gpumem._options import options

__version__ = "0.1.0"

__all__ = [
    "EXPORT_DISABLED_CHECKS",
    "GemmConfig",
    "UnsupportedError",
    "dot_general",
    "einsum",
    "explain",
    "matmul",
    "options",
]

EXPORT_DISABLED_CHECKS = _launcher.EXPORT_DISABLED_CHECKS
"""Pass as `disabled_checks=` to `jax.export.export`, which otherwise refuses our custom call."""

# Now rather than at the first op: a deserialised module calls the launcher without any op.
_launcher.register()
