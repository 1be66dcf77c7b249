"""The guard zones of tests/soak, round the real launcher and a "kernel" that runs on the host."""

import ctypes
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from jax_gpumem._cuda import compiler
from jax_gpumem._cuda.launch import Dimension, Pointer
from tests.helpers import assert_same, needs_cuda_tools
from tests.launcher.test_launcher import DATA, MAP, as_integers, new_launch
from tests.soak import guards as guard_zones
from tests.soak import worker

pytestmark = [needs_cuda_tools, pytest.mark.xdist_group("launcher")]


@pytest.fixture(scope="module")
def wrapper(loaded_driver, tmp_path_factory):
    library = guard_zones.build_wrapper(tmp_path_factory.mktemp("guards"))
    guard_zones.register_wrapper(library, loaded_driver.handler, loaded_driver.stages, "cpu")


@pytest.fixture
def guards(wrapper, driver, monkeypatch):
    guards = guard_zones.Guards()
    guards.watch_cuda(monkeypatch)
    return guards


def flip(address, at):
    ctypes.c_uint8.from_address(ctypes.c_void_p.from_address(address).value + at).value ^= 1


def test_a_write_just_before_or_after_a_result_is_caught(guards, driver, monkeypatch):
    monkeypatch.setattr(compiler, "compile_cached", lambda *_: SimpleNamespace(cubin=b"8 4"))
    driver.run_as_kernel(lambda xs: flip(xs[0], ctypes.c_int32.from_address(xs[1]).value))
    worker.check_the_guards(guards)
    assert guards.checked == 3


def test_an_alias_keeps_its_values_and_a_workspace_has_guards(guards, driver):
    data = np.arange(DATA.size, dtype=np.float32).reshape(DATA.shape)
    on_the_result = type(MAP)(1, MAP.axes, MAP.box)
    launch = new_launch([8, 4, 128], Pointer(2), Dimension(2, 0), on_the_result)
    driver.run_as_kernel(lambda arguments: flip(arguments[0], 77 + 3))
    assert_same(
        jax.jit(lambda x: launch([x], [x], workspace_bytes=77, aliases={0: 0}))(data), [data]
    )
    assert guards.faults == [
        "probe changed 1 bytes after its result 1, uint8[77], from 3 bytes away"
    ]
    calls = driver.take_calls()
    assert as_integers(calls["cuLaunchKernelEx"][0])[1] == 77
    assert calls["cuTensorMapEncodeTiled"][0]["extents"] == [16, 3, 5]
