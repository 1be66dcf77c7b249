"""CUDA source to cubin. It needs neither a GPU nor a driver."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jax_gpumem._cuda import ptxas_report
from jax_gpumem._errors import MissingComponent


class CompileError(RuntimeError):
    """NVRTC rejected a source. The message holds its log."""

    __module__ = "jax_gpumem"


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str
    """The compiler's warnings."""
    symbol: str
    """What the cubin calls the entry point, if one was named."""
    usage: dict[str, ptxas_report.Usage]
    """By each kernel's symbol."""


class Preprocessed(NamedTuple):
    listing: bytes
    """Every line that was read, from every file, and whether an `#if` skipped it."""
    files: list[str]
    """The headers on disk that were read, each as a folder joined to what the `#include` said."""
    errors: str


def advice_to_install() -> str:
    """Names the extra that matches JAX's CUDA plugin, because the two plugins conflict."""
    # If both are installed, JAX takes the newer.
    found = [x for x in ("cuda13", "cuda12") if importlib.util.find_spec(f"jax_{x}_plugin")]
    return f"install jax_gpumem with its [{found[0] if found else 'cuda13'}] extra"


@functools.cache
def _bindings() -> Any:
    # We avoid cuda.core, whose import takes longer than a whole first call from the cache may.
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise MissingComponent(
            f"NVRTC cannot be loaded ({str(error).splitlines()[0]}); {advice_to_install()}"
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


def _text(c_string: bytes) -> str:
    return c_string.rstrip(b"\0").decode(errors="replace")


def version() -> tuple[int, ...]:
    """NVRTC's major and minor version. Raises `MissingComponent` if there is no NVRTC."""
    return _checked(*_bindings().nvrtcVersion())


def compute_capabilities() -> list[tuple[int, int]]:
    """The compute capabilities that this NVRTC can compile for."""
    (numbers,) = _checked(*_bindings().nvrtcGetSupportedArchs())
    return [divmod(number, 10) for number in numbers]


@functools.cache
def cuda_header_dirs() -> tuple[str, ...]:
    """Where `cuda_bf16.h`, `cuda/std` and `crt/mma.h` are, as far as they are installed."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = map(find_nvidia_header_directory, ("cudart", "cccl", "nvcc"))
    return tuple(dict.fromkeys(filter(None, folders)))


def compile_cubin(
    source: str,
    file_name: str,
    flags: Sequence[str],
    headers: Sequence[tuple[str, str]] = (),
    entry: str | None = None,
) -> Compiled:
    """`headers` are pairs of a name and a text. `entry` is a kernel's name in C++."""
    nvrtc = _bindings()
    with _program(source, file_name, headers) as program:
        if entry:
            _checked(*nvrtc.nvrtcAddNameExpression(program, entry.encode()))
        # When NVRTC's own cache serves a program, ptxas does not run, and so reports nothing.
        status, report = _run(program, [*flags, ptxas_report.FLAG, "--no-cache"])
        log = ptxas_report.without_statistics(report)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            name = os.path.basename(file_name)
            raise CompileError(f"NVRTC could not compile {name} ({status.name}):\n{log}")
        ptx = _text(_read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        (symbol,) = (
            _checked(*nvrtc.nvrtcGetLoweredName(program, entry.encode())) if entry else [b""]
        )
        cubin = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        return Compiled(cubin, ptx, log, symbol.decode(), ptxas_report.usage_by_symbol(report))


def preprocess(
    source: str, file_name: str, flags: Sequence[str], headers: Sequence[tuple[str, str]] = ()
) -> Preprocessed:
    """What a compilation would read, up to any error. It takes about a tenth of the time."""
    with tempfile.TemporaryDirectory() as folder, _program(source, file_name, headers) as program:
        listing, includes = Path(folder, "listing"), Path(folder, "includes")
        # NVRTC has no such options of its own, but passes these on to its front end, EDG's.
        options = "--preprocess", f"--output={folder}/output", f"--list={listing}"
        tracing = "--trace_includes", f"--error_output={includes}"
        passed = [f"-Xcudafe={option}" for option in (*options, *tracing)]
        # The status is always a failure, since no code comes out. The log has any real error.
        _, errors = _run(program, [*flags, "--disable-warnings", *passed])
        if not (listing.exists() and includes.exists()):
            raise CompileError(f"NVRTC could not compile {file_name}:\n{errors}")
        names = (os.fsdecode(line.lstrip()) for line in includes.read_bytes().splitlines())
        files = [name for name in dict.fromkeys(names) if os.path.isabs(name)]
        return Preprocessed(listing.read_bytes(), files, errors)


@contextlib.contextmanager
def _program(source: str, file_name: str, headers: Sequence[tuple[str, str]]) -> Iterator[Any]:
    nvrtc = _bindings()
    _load_builtins()
    names, texts = ([os.fsencode(pair[i]) for pair in headers] for i in range(2))
    (program,) = _checked(
        *nvrtc.nvrtcCreateProgram(source.encode(), os.fsencode(file_name), len(names), texts, names)
    )
    try:
        yield program
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _run(program: Any, flags: Sequence[str]) -> tuple[Any, str]:
    """Runs the compiler, and returns its status and its log."""
    nvrtc = _bindings()
    (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), list(map(os.fsencode, flags)))
    return status, _text(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    (size,) = _checked(*get_size(program))
    data = bytearray(size)
    if size:  # A virtual architecture gives no cubin.
        _checked(*get(program, data))
    return bytes(data)
