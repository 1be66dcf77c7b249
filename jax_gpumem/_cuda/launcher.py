"""Loads the native launcher and registers it with XLA. Neither step touches a GPU."""

import ctypes
import functools

import jax

from jax_gpumem._cuda import resources
from jax_gpumem._errors import MissingComponent

# The version is that of the attributes' format. Exported modules store this name.
TARGET = "jax_gpumem_launch_v1"
EXPORT_DISABLED_CHECKS = (jax.export.DisabledSafetyCheck.custom_call(TARGET),)


@functools.cache
def register() -> str | None:
    """Registers the launcher, once. Returns what went wrong, if anything did."""
    path = resources.launcher_path()
    if path is None:
        return "was not built"
    try:
        handler = ctypes.CDLL(str(path)).gpumem_launch_v1
    except (OSError, AttributeError) as error:
        return f"cannot be loaded ({error})"
    jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(handler), platform="CUDA")
    return None


def require() -> None:
    if fault := register():
        raise MissingComponent(
            f"jax_gpumem's launcher {fault}; reinstall the package on Linux with a C++20 compiler"
            " on the PATH"
        )
