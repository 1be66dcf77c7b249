"""A program as its headers stood at one time, and the cubins that are built from it.

JAX's caches are keyed while tracing, but which headers count is known only when lowering, for one
architecture. So the key is a `Revision`, which is replaced once a header that it read has changed.
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.nvrtc import Compiled
from jax_gpumem._ops.user_kernel import map_uses, translation_unit
from jax_gpumem._ops.user_kernel.outline import Outline
from jax_gpumem._ops.user_kernel.program import UserProgram, plain_name
from jax_gpumem._ops.user_kernel.translation_unit import TranslationUnit
from jax_gpumem._ops.user_kernel.watch import Watch


class Build(NamedTuple):
    name: str
    source: str
    compiled: Compiled
    marked_ptx: str
    """PTX in which the library's loaders and stores say what they need of their tensor maps."""
    grid_constants: tuple[bool, ...]
    watch: Watch


class Revision:
    """A program and its builds. It is equal only to itself, so a new one misses JAX's caches."""

    def __init__(self, program: UserProgram) -> None:
        self._program = program
        self._builds: dict[tuple[str, ...], Build] = {}
        self.label = program.entry or _label(program)
        """Names the kernel in messages."""

    def build(self, arch: str) -> Build:
        flags = (*compiler.flags_for(arch), *self._program.options)
        if flags not in self._builds:
            self._builds[flags] = _build(self._program, flags)
        build = self._builds[flags]
        compiler.dump(build.name, build.source, build.compiled.cubin)
        return build

    def is_current(self) -> bool:
        # Another thread may add a build meanwhile.
        return all(build.watch.is_unchanged() for build in list(self._builds.values()))


class _Latest:
    """Holds the newest revision of a program."""

    def __init__(self, program: UserProgram) -> None:
        self.revision = Revision(program)


_latest = functools.lru_cache(maxsize=512)(_Latest)


def current(program: UserProgram) -> Revision:
    latest = _latest(program)
    if not latest.revision.is_current():
        latest.revision = Revision(program)
    return latest.revision


def _label(program: UserProgram) -> str:
    outline = Outline([program.source.text])
    if outline.has_kernel() or "include" not in program.source.text:
        return outline.only_kernel()
    # The kernel may be in a header, and none has been read yet.
    return program.source.file.stem.strip("<>")


def _build(program: UserProgram, flags: tuple[str, ...]) -> Build:
    now = time.time_ns()
    with translation_unit.read(program, flags) as unit:
        entry = program.entry or unit.outline.only_kernel()
        compiled = _cached(unit, (entry, flags), lambda: unit.compile(entry))
        marked = compiled
        has_markers = any(file.endswith(map_uses.HEADER) for file in unit.files)
        if has_markers and map_uses.TMA_OPCODE.search(compiled.ptx):
            # The markers are only comments, but they still move ptxas to other machine code.
            with_markers = functools.partial(unit.compile_to_ptx, entry, map_uses.FLAG)
            marked = _cached(unit, (entry, flags, map_uses.FLAG), with_markers)
    _warn_of(compiled, entry)
    name = plain_name(entry)
    grid_constants, watch = unit.outline.grid_constants(name), Watch(unit, flags, now)
    return Build(name, unit.text(entry), compiled, marked.ptx, grid_constants, watch)


def _cached(unit: TranslationUnit, inputs: object, compile_: Callable[[], Compiled]) -> Compiled:
    key = compiler.cache_key(inputs, unit.digest)
    if stored := compiler.load(key):
        return stored
    compiled = compile_()
    if unit.is_unchanged():  # A header that was saved meanwhile would not match the key.
        compiler.store(key, compiled)
    return compiled


def _warn_of(compiled: Compiled, entry: str) -> None:
    if compiled.log:
        warnings.warn(f"NVRTC, compiling {entry}:\n{compiled.log}", stacklevel=1)
    usage = compiled.usage[compiled.symbol]
    if usage.spill_store_bytes:
        warnings.warn(
            f"{entry} spills to local memory, which is slow. With {usage.registers} registers for"
            f" each thread, its code stores {usage.spill_store_bytes} bytes there and loads"
            f" {usage.spill_load_bytes}. Keep fewer values at once, or allow more registers through"
            " __launch_bounds__ or --maxrregcount.",
            stacklevel=1,
        )
