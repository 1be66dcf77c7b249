"""Keeps what NVRTC makes of our sources, so that a run and its workers compile each only once.

This also covers the tests that go round the package's own cache, or that empty it.
"""

import functools
import hashlib
import os
import pickle
import tempfile
from pathlib import Path

from jax_gpumem._cuda import compiler, nvrtc, resources


def headers_digest():
    """Of their present text, so that a planted bug is compiled afresh."""
    paths = (path for folder in resources.source_dirs() for path in sorted(folder.rglob("*.cuh")))
    return hashlib.sha256(b"".join(x.name.encode() + x.read_bytes() for x in paths)).hexdigest()


@functools.cache
def build_folder():
    """For what the tests build. The first call fixes it, since some tests move the cache."""
    folder = Path(os.environ["JAX_GPUMEM_CACHE_DIR"], "tests")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def keep_compilations():
    compile_afresh, folder = nvrtc.compile_cubin, build_folder()

    def compile_once(source, file_name, flags, *rest, **keywords):
        includes = [f"--include-path={path}" for path in resources.source_dirs()]
        # A user's kernel may read any file, so no key would cover it.
        if rest or keywords or [x for x in flags if x.startswith("--include-path")] != includes:
            return compile_afresh(source, file_name, flags, *rest, **keywords)
        # Line information holds the headers' paths.
        options = [x for x in flags if x not in includes or compiler.LINE_INFO in flags]
        key = repr((nvrtc.version(), source, file_name, options, headers_digest()))
        path = folder / f"{hashlib.sha256(key.encode()).hexdigest()}.pickle"
        if not path.exists():
            compiled = compile_afresh(source, file_name, flags)
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
                pickle.dump(tuple(compiled), file)
            os.replace(file.name, path)  # Another worker may be reading it.
        return nvrtc.Compiled(*pickle.loads(path.read_bytes()))

    nvrtc.compile_cubin = compile_once
