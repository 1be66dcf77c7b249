"""Loads the native launcher and registers it with XLA. Neither step touches a GPU."""

import ctypes
import functools
from typing import Any

import jax

from jax_gpumem._cuda import resources
from jax_gpumem._errors import MissingComponent

# The version is that of the attributes' format. Exported modules store this name.
TARGET = "jax_gpumem_launch_v1"
EXPORT_DISABLED_CHECKS = (jax.export.DisabledSafetyCheck.custom_call(TARGET),)


def stages(library: ctypes.CDLL) -> dict[str, Any]:
    """The launcher's handler for each of XLA's stages, as `register_ffi_target` takes them."""
    return {
        "instantiate": jax.ffi.pycapsule(library.gpumem_instantiate_v1),
        "prepare": jax.ffi.pycapsule(library.gpumem_prepare_v1),
        "execute": jax.ffi.pycapsule(library.gpumem_launch_v1),
    }


def register_state_type(library: ctypes.CDLL, platform: str) -> None:
    """Tells XLA the type of what `instantiate` returns. It has to come before the handlers."""
    type_id, type_info = library.gpumem_state_type_id, library.gpumem_state_type_info
    type_id.restype = type_info.restype = ctypes.c_void_p
    jax.ffi.register_ffi_type(
        f"{TARGET}_state",
        {"type_id": jax.ffi.pycapsule(type_id()), "type_info": jax.ffi.pycapsule(type_info())},
        platform,
    )


@functools.cache
def register() -> str | None:
    """Registers the launcher, once. Returns what went wrong, if anything did."""
    path = resources.launcher_path()
    if path is None:
        return "was not built"
    try:
        library = ctypes.CDLL(str(path))
        handlers = stages(library)
    except (OSError, AttributeError) as error:
        return f"cannot be loaded ({error})"
    register_state_type(library, "CUDA")
    jax.ffi.register_ffi_target(TARGET, handlers, platform="CUDA")
    return None


def require() -> None:
    if fault := register():
        raise MissingComponent(
            f"jax_gpumem's launcher {fault}; reinstall the package on Linux with a C++20 compiler"
            " on the PATH"
        )
