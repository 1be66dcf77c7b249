"""Turns kernel source into a cubin, through the caches."""

import dataclasses
import functools
import hashlib
import os
import warnings
from pathlib import Path

from jax_gpumem._cuda import cache, nvrtc, resources


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    """Names the source in dumps."""
    source: str
    """It may include the device library and our kernels."""
    entry: str | None = None
    """A user's kernel, as C++ names it. Such a program may include CUDA's headers too."""
    headers: tuple[tuple[str, str], ...] = ()
    """More that it may include, as pairs of a name and a text."""


def build(program: Program, arch: str) -> tuple[bytes, str]:
    """The cubin, and the entry point's symbol in it."""
    cubin, symbol = _load_or_compile(program, _flags(arch))
    if dump_dir := os.environ.get("JAX_GPUMEM_DUMP_DIR"):
        _dump(Path(os.path.expanduser(dump_dir)), program.name, program.source, cubin)
    return cubin, symbol


def cubin_for(name: str, source: str, arch: str) -> bytes:
    """For a source whose kernels are `extern "C"`."""
    return build(Program(name, source), arch)[0]


def compile_uncached(name: str, source: str, arch: str) -> nvrtc.Compiled:
    return _compile(Program(name, source), _flags(arch))


def forget_loaded_kernels() -> None:
    """The next use of each goes to the disk cache again."""
    _load_or_compile.cache_clear()


def _flags(arch: str) -> tuple[str, ...]:
    # NVRTC would otherwise find headers in the working directory, unknown to the cache's key.
    flags = (f"--gpu-architecture={arch}", "--std=c++20", "--no-source-include")
    timeout = os.environ.get("JAX_GPUMEM_BARRIER_TIMEOUT_MS")
    if not timeout:
        return flags
    if not timeout.isdecimal() or int(timeout) == 0:
        raise ValueError(
            f"JAX_GPUMEM_BARRIER_TIMEOUT_MS must be a positive whole number; got {timeout!r}"
        )
    return (*flags, f"-DGPUMEM_BARRIER_TIMEOUT_MS={int(timeout)}")


def _compile(program: Program, flags: tuple[str, ...]) -> nvrtc.Compiled:
    folders: list[Path | str] = list(resources.source_dirs())
    if program.entry:
        folders += nvrtc.cuda_header_dirs()
        # Otherwise a plain constexpr function counts as host code, which NVRTC refuses.
        flags = (*flags, "--device-as-default-execution-space")
    includes = [f"--include-path={folder}" for folder in folders]
    return nvrtc.compile_cubin(
        program.source, f"{program.name}.cu", [*flags, *includes], program.headers, program.entry
    )


@functools.lru_cache(maxsize=512)
def _load_or_compile(program: Program, flags: tuple[str, ...]) -> tuple[bytes, str]:
    # The headers' contents, not their place: two environments can share a cache.
    inputs = repr((nvrtc.version(), flags, _headers_digest(), program))
    key = hashlib.sha256(inputs.encode()).hexdigest()
    entry = cache.load(key)
    if entry is None:
        compiled = _compile(program, flags)
        if compiled.log and program.entry:
            warnings.warn(f"NVRTC, compiling {program.entry}:\n{compiled.log}", stacklevel=1)
        entry = compiled.symbol.encode() + b"\0" + compiled.cubin
        cache.store(key, entry)
    symbol, _, cubin = entry.partition(b"\0")
    return cubin, symbol.decode()


@functools.cache
def _headers_digest() -> str:
    digest = hashlib.sha256()
    for folder in resources.source_dirs():
        for path in sorted(folder.rglob("*.cuh")):
            digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _dump(folder: Path, name: str, source: str, cubin: bytes) -> None:
    stem = f"{name}_{hashlib.sha256(cubin).hexdigest()[:8]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{stem}.cu").write_text(source, encoding="utf-8")
        (folder / f"{stem}.cubin").write_bytes(cubin)
    except OSError as error:
        raise OSError(
            f"JAX_GPUMEM_DUMP_DIR is {folder}, which cannot be written: {error}"
        ) from error
