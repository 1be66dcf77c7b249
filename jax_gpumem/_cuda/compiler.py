"""Turns kernel source into a cubin, through the caches."""

import functools
import hashlib
import os
from pathlib import Path

from jax_gpumem._cuda import cache, nvrtc, resources


def cubin_for(name: str, source: str, arch: str) -> bytes:
    """Compiles `source`, which may include the device library and our kernels."""
    cubin = _load_or_compile(name, source, _flags(arch))
    if dump_dir := os.environ.get("JAX_GPUMEM_DUMP_DIR"):
        _dump(Path(os.path.expanduser(dump_dir)), name, source, cubin)
    return cubin


def compile_uncached(name: str, source: str, arch: str) -> nvrtc.Compiled:
    return _compile(name, source, _flags(arch))


def _flags(arch: str) -> tuple[str, ...]:
    flags = (f"--gpu-architecture={arch}", "--std=c++20")
    timeout = os.environ.get("JAX_GPUMEM_BARRIER_TIMEOUT_MS")
    if not timeout:
        return flags
    if not timeout.isdecimal() or int(timeout) == 0:
        raise ValueError(
            f"JAX_GPUMEM_BARRIER_TIMEOUT_MS must be a positive whole number; got {timeout!r}"
        )
    return (*flags, f"-DGPUMEM_BARRIER_TIMEOUT_MS={int(timeout)}")


def _compile(name: str, source: str, flags: tuple[str, ...]) -> nvrtc.Compiled:
    includes = [f"--include-path={folder}" for folder in resources.source_dirs()]
    return nvrtc.compile_cubin(source, f"{name}.cu", [*flags, *includes])


@functools.lru_cache(maxsize=512)
def _load_or_compile(name: str, source: str, flags: tuple[str, ...]) -> bytes:
    # The headers' contents, not their place: two environments can share a cache.
    inputs = repr((nvrtc.version(), flags, _headers_digest(), name, source))
    key = hashlib.sha256(inputs.encode()).hexdigest()
    cubin = cache.load(key)
    if cubin is None:
        cubin = _compile(name, source, flags).cubin
        cache.store(key, cubin)
    return cubin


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
