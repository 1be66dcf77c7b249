"""CUDA source to cubin. It needs neither a GPU nor a driver."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax_gpumem._errors import MissingComponent


class CompileError(RuntimeError):
    """NVRTC rejected a source. The message holds its log."""


class Compiled(NamedTuple):
    cubin: bytes
    log: str


@functools.cache
def _bindings() -> Any:
    # Not cuda.core: importing it takes longer than a whole first call from the cache may.
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise MissingComponent(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}); install jax_gpumem with its"
            " [cuda13] extra"
        ) from error
    return nvrtc


@functools.cache
def _load_builtins() -> None:
    """NVRTC 13.0's wheel cannot find its own second library once JAX has loaded the first."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    major, minor = version()
    if library := load_nvidia_dynamic_lib("nvrtc").abs_path:
        builtins = Path(library).with_name(f"libnvrtc-builtins.so.{major}.{minor}")
        if builtins.is_file():
            ctypes.CDLL(str(builtins))


def _checked(status: Any, *values: Any) -> tuple[Any, ...]:
    if status != _bindings().nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC failed with {status.name}")
    return values


def version() -> tuple[int, ...]:
    """NVRTC's major and minor version. Raises `MissingComponent` if there is no NVRTC."""
    return _checked(*_bindings().nvrtcVersion())


def compile_cubin(source: str, file_name: str, flags: Sequence[str]) -> Compiled:
    nvrtc = _bindings()
    _load_builtins()
    (program,) = _checked(*nvrtc.nvrtcCreateProgram(source.encode(), file_name.encode(), 0, [], []))

    def read(get_size: Any, get: Any) -> bytes:
        (size,) = _checked(*get_size(program))
        data = bytearray(size)
        _checked(*get(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [x.encode() for x in flags])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise CompileError(f"NVRTC could not compile {file_name} ({status.name}):\n{text}")
        return Compiled(read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
