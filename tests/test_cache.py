"""The compiler's caches and dumps."""

import os
import shutil

import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import cache, compiler, nvrtc, resources
from tests.helpers import lower_for_hopper, needs_cuda_tools, run_python, spec

pytestmark = needs_cuda_tools

SOURCE = '#include "gpumem/common.cuh"\nextern "C" __global__ void f(int* x) { *x = 1; }'


def forget():
    compiler._load_or_compile.cache_clear()
    compiler._headers_digest.cache_clear()


def cubin_as_a_new_process(source=SOURCE, arch="sm_90a"):
    forget()
    return compiler.cubin_for("f", source, arch)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_GPUMEM_CACHE_DIR", str(tmp_path / "a cache"))
    forget()
    yield tmp_path / "a cache"
    forget()


@pytest.fixture
def compilations(monkeypatch):
    calls, real = [], nvrtc.compile_cubin
    monkeypatch.setattr(nvrtc, "compile_cubin", lambda *args: calls.append(args) or real(*args))
    return calls


def test_a_second_process_does_not_compile(folder):
    expected = cubin_as_a_new_process()
    printed = run_python(
        f"""
        from jax_gpumem._cuda import compiler, nvrtc
        nvrtc.compile_cubin = None
        print(compiler.cubin_for("f", {SOURCE!r}, "sm_90a").hex())
        """
    )
    assert bytes.fromhex(printed) == expected


def test_every_input_is_part_of_the_key(folder, compilations, monkeypatch, tmp_path):
    cubin_as_a_new_process()
    include, kernels = resources.source_dirs()
    moved = shutil.copytree(include, tmp_path / "moved headers")
    monkeypatch.setattr(resources, "source_dirs", lambda: (moved, kernels))
    cubin_as_a_new_process()
    assert len(compilations) == 1

    cubin_as_a_new_process(source=SOURCE.replace("1", "2"))
    cubin_as_a_new_process(arch="sm_80")
    with (moved / "gpumem/common.cuh").open("a") as header:
        header.write("// edited\n")
    cubin_as_a_new_process()
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "5")
    cubin_as_a_new_process()
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 99))
    cubin_as_a_new_process()
    assert len(compilations) == len(list(folder.iterdir())) == 6


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:-1], lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    expected = cubin_as_a_new_process()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cubin_as_a_new_process() == cubin_as_a_new_process() == expected
    assert len(compilations) == 2


def test_an_unusable_folder_warns_once_and_compiles(folder):
    folder.write_text("a file")
    with pytest.warns(UserWarning, match="Set JAX_GPUMEM_CACHE_DIR") as caught:
        assert cubin_as_a_new_process() == cubin_as_a_new_process()
    assert len(caught) == 1
    assert folder.read_text() == "a file"


def test_eviction_takes_the_least_recently_used_and_only_our_files(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    first, second, third = ("a" * 64, "b" * 64, "c" * 64)
    cache.store(first, b"1")
    cache.store(second, b"2")
    (folder / "notes.kernel").write_text("the user's")
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    cache.load(first)
    cache.store(third, b"3")
    assert [cache.load(key) for key in (first, second, third)] == [b"1", None, b"3"]
    assert (folder / "notes.kernel").exists()


def test_one_cubin_serves_every_shape(folder, compilations):
    def product(a, b):
        return gm.matmul(a, b, config=gm.GemmConfig())

    for m, n, k in ((128, 256, 64), (1000, 72, 4096)):
        lower_for_hopper(product, spec(m, k), spec(k, n))
    assert len(compilations) == 1


def test_dumps_come_from_the_cache_too(folder, monkeypatch, tmp_path):
    cubin = cubin_as_a_new_process()
    monkeypatch.setenv("JAX_GPUMEM_DUMP_DIR", str(tmp_path / "dump"))
    compiler.cubin_for("f", SOURCE, "sm_90a")
    dumped = {path.suffix: path.read_bytes() for path in (tmp_path / "dump").iterdir()}
    assert dumped == {".cu": SOURCE.encode(), ".cubin": cubin}


def test_bad_settings_and_sources_name_their_cause(folder, monkeypatch, tmp_path):
    with pytest.raises(nvrtc.CompileError, match=r'f.cu\(1\): error: identifier "oops"'):
        cubin_as_a_new_process("__global__ void f() { oops; }")
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_GPUMEM_DUMP_DIR", str(tmp_path / "file"))
    with pytest.raises(OSError, match=r"JAX_GPUMEM_DUMP_DIR is .*file"):
        cubin_as_a_new_process()
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "1s")
    with pytest.raises(ValueError, match="positive whole number; got '1s'"):
        cubin_as_a_new_process()
