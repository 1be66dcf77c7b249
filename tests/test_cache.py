"""The compiler's caches and dumps."""

import concurrent.futures
import ctypes
import hashlib
import os
import re
import shutil
import signal
import time

import pytest

import jax_gpumem as gm
from jax_gpumem._cuda import cache, compiler, nvrtc, resources
from tests.helpers import lower_for_hopper, needs_cuda_tools, run_python, spec

pytestmark = needs_cuda_tools

SOURCE = '#include "gpumem/common.cuh"\nextern "C" __global__ void f(int* x) { *x = 1; }'
OTHER = SOURCE.replace("1", "2")


def forget():
    compiler._load_or_compile.cache_clear()


def cubin_as_a_new_process(source=SOURCE, arch="sm_90a"):
    forget()
    return compiler.compile_cached("f", source, arch).cubin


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
        print(compiler.compile_cached("f", {SOURCE!r}, "sm_90a").cubin.hex())
        """
    )
    assert bytes.fromhex(printed) == expected


def test_an_entry_keeps_all_that_the_compiler_said(folder, compilations):
    source = """
    extern "C" __global__ void plain(int* x) { int unused; *x = 1; }
    extern "C" __global__ void __launch_bounds__(1024, 2) f(volatile float* x) {
      __shared__ volatile float tile[100];
      float kept[50];
      for (int i = 0; i < 50; ++i) kept[i] = x[i];
      for (int i = 0; i < 50; ++i) tile[i] = kept[49 - i];
    }"""
    fresh = compiler.compile_cached("f", source, "sm_90a")
    forget()
    stored = compiler.compile_cached("f", source, "sm_90a")
    assert (stored, len(compilations)) == (fresh, 1)
    assert '"unused" was declared' in stored.log
    assert "ptxas" not in stored.log
    assert ".entry plain" in stored.ptx
    plain, spilling = stored.usage["plain"], stored.usage["f"]
    assert plain[1:] == (0, 0, 0, 0)
    assert (spilling.registers, spilling.static_shared_bytes) == (32, 400)
    assert min(spilling.spill_store_bytes, spilling.spill_load_bytes, spilling.stack_bytes) > 0


def test_an_entry_of_a_cubin_alone_is_a_miss(folder, compilations):
    inputs = "f", SOURCE, compiler.flags_for("sm_90a"), compiler._headers_digest(SOURCE)
    cache.store(hashlib.sha256(repr((nvrtc.version(), inputs)).encode()).hexdigest(), b"\0cubin")
    assert cubin_as_a_new_process().startswith(b"\x7fELF")
    assert len(compilations) == 1


def test_line_information_names_the_headers_where_they_now_are(folder, monkeypatch, tmp_path):
    source = SOURCE.replace("common", "fence").replace("*x = 1", "gpumem::fence_async_view_proxy()")
    assert ".loc" not in compiler.compile_cached("f", source, "sm_90a").ptx
    include, kernels = resources.source_dirs()
    for headers in include, shutil.copytree(include, tmp_path / "moved"):
        monkeypatch.setattr(resources, "source_dirs", lambda x=headers: (x, kernels))
        forget()
        with gm.options(interpret=True):
            ptx = compiler.compile_cached("f", source, "sm_90a").ptx
        assert re.search(r"\.loc.*inlined_at 1 2 ", ptx)
        assert f'"{headers}/gpumem/fence.cuh"' in ptx


def test_every_input_is_part_of_the_key(folder, compilations, monkeypatch, tmp_path):
    cubin_as_a_new_process()
    include, kernels = resources.source_dirs()
    moved = shutil.copytree(include, tmp_path / "moved headers")
    monkeypatch.setattr(resources, "source_dirs", lambda: (moved, kernels))
    (moved / "gpumem/wgmma.cuh").write_text("// This kernel does not include it.\n")
    cubin_as_a_new_process()
    assert len(compilations) == 1

    cubin_as_a_new_process(source=OTHER)
    cubin_as_a_new_process(arch="sm_80")
    with (moved / "gpumem/common.cuh").open("a") as header:
        header.write("// edited\n")
    cubin_as_a_new_process()
    monkeypatch.setenv("JAX_GPUMEM_BARRIER_TIMEOUT_MS", "5")
    cubin_as_a_new_process()
    monkeypatch.setattr(nvrtc, "version", lambda: (13, 99))
    cubin_as_a_new_process()
    assert len(compilations) == len(list(folder.iterdir())) == 6


def test_a_header_that_another_includes_is_part_of_the_key(folder, compilations, edit_header):
    source = SOURCE.replace("gpumem/common.cuh", "movement/row_pairing.cuh")
    cubin_as_a_new_process(source)
    edit_header("vector.cuh", "#pragma once", "#pragma once  // edited")
    cubin_as_a_new_process(source)
    assert len(compilations) == 2


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda x: b"", lambda x: x[:-1], lambda x: x + b"\0", lambda x: bytes(len(x))),
        lambda x: x[:99] + bytes([x[99] ^ 1]) + x[100:],
    ],
    ids=["empty", "truncated", "lengthened", "zeroed", "altered"],
)
def test_a_damaged_entry_is_replaced(folder, compilations, damage):
    expected = cubin_as_a_new_process()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cubin_as_a_new_process() == cubin_as_a_new_process() == expected
    assert len(compilations) == 2


def test_another_kernel_s_entry_is_not_taken_for_this_one(folder):
    expected = [cubin_as_a_new_process(source) for source in (SOURCE, OTHER)]
    first, second = folder.iterdir()
    shutil.copy(first, second)
    assert [cubin_as_a_new_process(source) for source in (SOURCE, OTHER)] == expected


def uncached(source):
    return compiler.compile_uncached("f", source, "sm_90a").cubin


@pytest.mark.slow
def test_eight_processes_on_a_cold_cache(folder):
    """They start each of two kernels together, before the folder exists."""
    printed = run_python(
        f"""
        import multiprocessing, warnings
        from jax_gpumem._cuda import compiler
        warnings.simplefilter("error", UserWarning)
        context = multiprocessing.get_context("fork")
        barrier = context.Barrier(8)

        def build(source):
            barrier.wait(timeout=300)
            return compiler.compile_cached("f", source, "sm_90a").cubin.hex()

        with context.Pool(8) as pool:
            for source in {SOURCE!r}, {OTHER!r}:
                print(*pool.map(build, [source] * 8, chunksize=1))
        """
    )
    expected = [uncached(SOURCE), uncached(OTHER)]
    assert list(map(bytes.fromhex, printed.split())) == [x for x in expected for _ in range(8)]
    stored = [compiler.load(path.stem).cubin for path in folder.iterdir()]
    assert sorted(stored) == sorted(expected)


@pytest.mark.slow
def test_a_process_killed_while_writing(folder):
    """The system kills it when the file reaches 100 bytes."""
    status = run_python(
        f"""
        import os, resource, signal
        from jax_gpumem._cuda import compiler
        compiler.compile_uncached("f", "", "sm_90a")  # Imports may write too.
        if os.fork() == 0:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            compiler.compile_cached("f", {SOURCE!r}, "sm_90a")
        else:
            print(os.waitstatus_to_exitcode(os.wait()[1]))
        """
    )
    (unfinished,) = folder.iterdir()
    assert (int(status), unfinished.stat().st_size) == (-signal.SIGXFSZ, 100)
    assert cubin_as_a_new_process() == uncached(SOURCE)
    assert unfinished.exists()  # For all that the cache knows, its writer is still at work.
    os.utime(unfinished, (time.time() - 7200,) * 2)
    cubin_as_a_new_process(OTHER)
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 2


@pytest.mark.slow
def test_a_full_folder_warns_once_and_keeps_no_part_of_an_entry(folder):
    """A limit on the size of files makes the system refuse a write part of the way through."""
    printed = run_python(
        f"""
        import resource, warnings
        from jax_gpumem._cuda import compiler
        compiler.compile_uncached("f", "", "sm_90a")
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with warnings.catch_warnings(record=True, action="always") as caught:
            for source in {SOURCE!r}, {OTHER!r}:
                print(compiler.compile_cached("f", source, "sm_90a").cubin.hex())
        print(*(warning.message for warning in caught), sep="\\n")
        """
    )
    *cubins, warning = printed.splitlines()
    assert list(map(bytes.fromhex, cubins)) == [uncached(SOURCE), uncached(OTHER)]
    assert "cannot write to its kernel cache" in warning
    assert list(folder.iterdir()) == []


def bound_by_permissions(function):
    """Runs it on a thread that has given up any capabilities, so that root is bound too."""

    def run():
        version_3, nothing = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(version_3, nothing) == 0
        return function()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def test_a_read_only_folder_serves_what_it_has_and_warns_of_the_rest(folder, compilations):
    expected = [cubin_as_a_new_process(), uncached(OTHER)]
    (entry,) = folder.iterdir()
    entry.chmod(0o444)
    folder.chmod(0o555)
    compilations.clear()
    with pytest.warns(UserWarning, match="Permission denied.*Set JAX_GPUMEM_CACHE_DIR"):
        found = bound_by_permissions(lambda: list(map(cubin_as_a_new_process, (SOURCE, OTHER))))
    assert (found, len(compilations), list(folder.iterdir())) == (expected, 1, [entry])


def test_an_entry_that_cannot_be_removed_does_not_stop_eviction(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 1)
    (stuck := folder / f"{'0' * 64}.kernel").mkdir(parents=True)
    os.utime(stuck, (0, 0))
    cache.store("a" * 64, b"1")
    os.utime(folder / f"{'a' * 64}.kernel", (1, 1))
    cache.store("b" * 64, b"2")
    assert (cache.load("a" * 64), cache.load("b" * 64)) == (None, b"2")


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
    compiler.compile_cached("f", SOURCE, "sm_90a")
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
