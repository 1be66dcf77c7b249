"""Puts each buffer that a kernel writes between two guard zones, and checks them after the launch.

The host fills one allocation for each buffer, with a guard, poison, and a guard. The kernel, which
is compiled as usual, is given an address within it. Then the host reads all of it back.
"""

import ctypes
import functools
import os
import subprocess
from pathlib import Path

import jax
import jaxlib
import numpy as np
from jax.experimental.mosaic import gpu as mosaic
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jax_gpumem._cuda.launch import Launch

TARGET = "jax_gpumem_guarded_launch"
GUARD_BYTES = 1 << 16
# Random, so that neither a repeated value nor a bitwise reduction can pass for it.
GUARD = np.random.default_rng(0).integers(0, 256, GUARD_BYTES, np.uint8)
POISON = 0xFF  # NaN, in every float type.


def build_wrapper(folder):
    source, library = Path(__file__).with_name("guarded_launch.cc"), Path(folder, "guarded.so")
    headers = Path(jaxlib.__file__).with_name("include")
    compiler = os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC"
    subprocess.run([*compiler, f"-I{headers}", source, "-o", library], check=True)
    return library


def register_wrapper(library, execute, stages, platform):
    """Only `execute` is wrapped, since the other `stages` read no buffer."""
    wrapper = ctypes.CDLL(str(library))
    wrapper.wrap_handler(execute, ctypes.c_int64(GUARD_BYTES))
    guarded = stages | {"execute": jax.ffi.pycapsule(wrapper.guarded_launch)}
    jax.ffi.register_ffi_target(TARGET, guarded, platform)


class Guards:
    def __init__(self):
        self.checked = 0
        """How many buffers have been."""
        self.faults = []

    def watch_cuda(self, monkeypatch):
        """It needs `register_wrapper`."""

        def call(launch, operands, results, workspace_bytes=0, aliases=None):
            workspace = [jax.ShapeDtypeStruct((workspace_bytes,), np.uint8)] * (workspace_bytes > 0)
            written = [*results, *workspace]
            count = len(written)
            contents = {result: operands[operand] for operand, result in (aliases or {}).items()}
            arenas = _arenas(written, contents)
            twins = {len(operands) + i: count + i for i in range(count)}
            run = jax.ffi.ffi_call(TARGET, [*written, *arenas], input_output_aliases=twins)
            arenas = run(*operands, *arenas, **launch.attributes())[count:]
            return self._opened(launch.kernel, written, *arenas)[: len(results)]

        monkeypatch.setattr(Launch, "__call__", call)

    def watch_pallas(self, monkeypatch):
        """Mosaic's host code takes the addresses of the operands and the results as one list.

        So an extra operand takes the place of a result, and the host code adds the offset.
        """
        lower = mosaic.core._mosaic_gpu_lowering_rule

        def rule(ctx, *operands, module, out_types, input_output_aliases=(), **rest):
            assert not input_output_aliases, "our Pallas kernels updated nothing in place"
            written, first = ctx.avals_out, len(operands)
            larger = [jax.core.ShapedArray(x.shape, x.dtype) for x in map(_arena_type, written)]
            fill = mlir.lower_fun(lambda: _arenas(written, {}))
            _offset_buffers(module, range(first, first + len(written)))
            arenas = lower(
                ctx.replace(avals_in=[*ctx.avals_in, *larger], avals_out=larger),
                *(*operands, *fill(ctx.replace(avals_in=[], avals_out=larger))),
                module=module,
                out_types=larger,
                input_output_aliases=tuple((first + i, i) for i in range(len(written))),
                **rest,
            )
            check = mlir.lower_fun(functools.partial(self._opened, "a Pallas kernel", written))
            return check(ctx.replace(avals_in=larger), *arenas)

        monkeypatch.setattr(mosaic.core, "_mosaic_gpu_lowering_rule", rule)

    def _opened(self, kernel, written, *arenas):
        """One callback for them all, which XLA cannot drop for a buffer that nothing reads."""
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in written]

        def check(*arenas):
            results = []
            for i, (arena, like) in enumerate(zip(map(np.asarray, arenas), types, strict=True)):
                before, inside, after = np.split(arena, [GUARD_BYTES, -GUARD_BYTES])
                for side, hit in ("before", (before != GUARD)[::-1]), ("after", after != GUARD):
                    if hit.any():
                        self.faults.append(
                            f"{kernel} changed {hit.sum()} bytes {side} its result {i},"
                            f" {like.dtype}{list(like.shape)}, from {hit.argmax()} bytes away"
                        )
                self.checked += 1
                results.append(inside.view(like.dtype).reshape(like.shape).copy())
            return results

        return jax.pure_callback(check, types, *arenas)


def _arena_type(like):
    return jax.ShapeDtypeStruct((like.size * like.dtype.itemsize + 2 * GUARD_BYTES,), np.uint8)


def _arenas(written, contents):
    """`contents` are by index, for the buffers that are updated in place."""
    types = list(map(_arena_type, written))

    def fill(contents):
        arenas = [np.full(like.shape, POISON, np.uint8) for like in types]
        for arena in arenas:
            arena[:GUARD_BYTES] = arena[-GUARD_BYTES:] = GUARD
        for i, array in contents.items():
            arenas[i][GUARD_BYTES:-GUARD_BYTES] = np.asarray(array).ravel().view(np.uint8)
        return arenas

    return jax.pure_callback(fill, types, contents)


def _offset_buffers(module, indices):
    """The host function starts with a load from its last argument for each buffer."""
    (host,) = (op for op in module.body if "llvm.emit_c_interface" in op.attributes)
    block = host.regions[0].blocks[0]
    slots = {
        use.owner.attributes["rawConstantIndices"][0]: use.owner.result
        for use in block.arguments[-1].uses
        if use.owner.operation.name == "llvm.getelementptr"
    }
    for index in indices:
        (load,) = (use.owner for use in slots[index].uses)
        with ir.InsertionPoint.after(load), load.location:
            byte = ir.IntegerType.get_signless(8)
            moved = mosaic.utils.getelementptr(load.result, [GUARD_BYTES], byte)
        load.result.replace_all_uses_except(moved, moved.owner.operation)
