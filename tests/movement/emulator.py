"""Builds a data-movement kernel's own source for the CPU (emulator.h), and calls it from JAX."""

import functools
import hashlib
import os
import struct
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_gpumem._cuda import resources
from tests.compilations import build_folder, headers_digest

HEADER = Path(__file__).with_name("emulator.h")
REPLACED = ("async_copy", "bulk_copy", "bulk_group", "fence", "half", "load", "mbarrier")
REPLACED += ("shared_memory", "store")
FLAGS = ("-std=c++20", "-w", "-pthread", "-fsanitize=address,undefined", "-fno-sanitize-recover")


class Emulator:
    def __init__(self, folder):
        self.folder = folder
        (folder / "gpumem").mkdir(parents=True, exist_ok=True)
        for header in REPLACED:
            (folder / f"gpumem/{header}.cuh").touch()
        folders = (folder, HEADER.parent, *resources.source_dirs())
        self.compiler = [os.environ.get("CXX", "c++"), *FLAGS, *(f"-I{path}" for path in folders)]
        # Parsing it would be a third of every build. GCC finds this before the header itself.
        self.compile(folder / "emulator.h.gch", "-xc++-header", HEADER)

    def compile(self, output, *arguments, source=""):
        if not output.exists():
            partial = output.with_suffix(f".{os.getpid()}")
            command = [*self.compiler, *arguments, "-o", partial]
            subprocess.run(command, input=source.encode(), check=True)
            partial.replace(output)  # Another worker may be building it too.

    def launch(self, kernel, *inputs, out, on_launch):
        """Takes the place of `BufferKernel.__call__`."""
        program = self.build(kernel, len(inputs) + 1)
        result = jax.ShapeDtypeStruct(out.shape, out.dtype)

        def run(*arrays):
            on_launch()
            buffers = [np.asarray(array).tobytes() for array in arrays]
            if len(arrays) == len(inputs):
                buffers.append(b"\xa5" * result.size * result.dtype.itemsize)
            buffers.append(struct.pack(f"{len(kernel.shape)}Q", *kernel.shape))
            request = struct.pack(
                "4Q", kernel.blocks, kernel.threads, kernel.shared_bytes, len(buffers)
            )
            request += b"".join(struct.pack("Q", len(buffer)) + buffer for buffer in buffers)
            done = subprocess.run(
                program, input=request, capture_output=True, env={"ASAN_OPTIONS": "detect_leaks=0"}
            )
            assert done.returncode == 0, done.stderr.decode()
            return np.frombuffer(done.stdout, result.dtype).reshape(result.shape)

        updated = [out] if isinstance(out, jax.Array) else []
        return jax.pure_callback(run, result, *map(jnp.asarray, (*inputs, *updated)))

    def build(self, kernel, buffers):
        arguments = "".join(f"a[{i}], " for i in range(buffers))
        entry_point = kernel.entry_point(range(buffers)).source()
        source = (
            f'#include "emulator.h"\n{entry_point}int main() {{'
            f" return emulator::run([](void** a) {{"
            f" {kernel.name}({arguments}*static_cast<Kernel::Shape*>(a[{buffers}])); }}); }}"
        )
        program = self.folder / hashlib.sha256(source.encode()).hexdigest()
        self.compile(program, "-xc++", "-", source=source)
        return program


def emulator():
    key = hashlib.sha256(repr((headers_digest(), HEADER.read_text(), FLAGS)).encode()).hexdigest()
    return _emulator_in(build_folder() / f"emulator_{key}")


_emulator_in = functools.cache(Emulator)
