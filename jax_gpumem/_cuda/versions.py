"""Whether NVRTC and the driver are new enough for the kernels."""

import ctypes
import functools

from jax_gpumem._card import Card
from jax_gpumem._cuda import nvrtc
from jax_gpumem._errors import MissingComponent

# 12.6 lacks the `sync_restrict` fences. 12.8 makes each wgmma wait for the one before it, and
# cannot compile the Blackwell kernels.
OLDEST_NVRTC = 12, 9
# The launcher calls cuKernelGetParamInfo, which came with this version.
OLDEST_DRIVER = 12, 4


def require_for(card: Card | None) -> None:
    compiler = nvrtc.version()
    if compiler < OLDEST_NVRTC:
        raise MissingComponent(
            f"NVRTC is {_dotted(compiler)}, and the kernels need {_dotted(OLDEST_NVRTC)} or later;"
            f" {nvrtc.advice_to_install()}"
        )
    if card is None:
        return
    known = nvrtc.compute_capabilities()
    if card.compute_capability > min(known) and card.compute_capability not in known:
        raise MissingComponent(
            f"NVRTC {_dotted(compiler)} cannot compile for {card.arch}; install a newer one"
        )
    # A card that was only named may be in another machine, with another driver.
    if card.name is not None and (driver := driver_version()):
        _check_driver(driver, compiler)


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports; None if there is no driver."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    failed = library.cuDriverGetVersion(ctypes.byref(number))
    return None if failed else divmod(number.value // 10, 100)


def _check_driver(driver: tuple[int, int], compiler: tuple[int, ...]) -> None:
    # A driver loads the cubins of any NVRTC up to its own major version.
    needed = max(OLDEST_DRIVER, (compiler[0], 0))
    if driver >= needed:
        return
    cure = "update the driver"
    if driver >= OLDEST_DRIVER:
        cure += f", or install jax_gpumem with only its [cuda{driver[0]}] extra"
    raise MissingComponent(
        f"the NVIDIA driver supports CUDA {_dotted(driver)}, and kernels from NVRTC"
        f" {_dotted(compiler)} need {_dotted(needed)} or later; {cure}"
    )


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
