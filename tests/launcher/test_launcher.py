"""The native launcher, called through JAX, against a fake driver with four devices."""

import concurrent.futures
import dataclasses
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from jax_gpumem._cuda import launcher
from jax_gpumem._cuda.launch import (
    Bytes,
    Dimension,
    Im2colTensorMap,
    Launch,
    Pointer,
    TiledTensorMap,
    uint32,
)
from tests.helpers import absent_card, needs_cuda_tools, spec

pytestmark = [needs_cuda_tools, pytest.mark.xdist_group("launcher")]  # One worker builds it.

# The first call of a program raises the former, and later ones the latter.
LaunchFailed = (jax.errors.JaxRuntimeError, ValueError)
DATA = np.zeros((3, 5, 16), np.float32)
MAP = TiledTensorMap(0, axes=(2, 0, 1), box=(8, 2, 1), swizzle_bytes=32)
IM2COL = Im2colTensorMap(0, (2, 1, 0), lower_corner=(-1,), upper_corner=(-2,), channels=8, pixels=9)
serial = itertools.count()


def new_launch(sizes, *parameters, **keywords):
    """A launch of a kernel that has not been loaded yet, whose parameters have `sizes`."""
    defaults = {"kernel": "probe", "grid": (64, 1, 1), "block": (32, 2, 1)}
    cubin = f"{' '.join(map(str, sizes))} #{next(serial)}".encode()
    return Launch(cubin=cubin, parameters=parameters, **defaults | keywords)


def run(launch, data=DATA, **keywords):
    return jax.block_until_ready(launch([data], [spec(*data.shape, dtype=data.dtype)], **keywords))


def as_integers(call):
    return [int.from_bytes(bytes(argument), "little") for argument in call["arguments"]]


def test_launch_shape_and_scalars_reach_the_driver(driver):
    parameters = uint32(0xFFFFFFFE), Dimension(0, 1), Dimension(2, 0), Bytes(b"\x00\x01")
    launch = new_launch([4, 4, 4, 2], *parameters, cluster=(2, 1, 1), shared_bytes=100_000)
    assert len(run(launch, workspace_bytes=77)) == 1
    (call,) = driver.take_calls()["cuLaunchKernelEx"]
    assert as_integers(call) == [0xFFFFFFFE, 5, 77, 256]
    assert (call["grid"], call["block"], call["cluster"]) == ([64, 1, 1], [32, 2, 1], [2, 1, 1])
    assert call["shared_bytes"] == 100_000


@pytest.mark.parametrize("aliased", [False, True])
def test_pointers_and_aliasing(driver, aliased):
    launch, aliases = new_launch([8, 8], Pointer(0), Pointer(1)), {0: 0} if aliased else None
    # Outside `jit`, the barrier after an aliased result would copy it.
    (result,) = jax.block_until_ready(jax.jit(lambda x: run(launch, x, aliases=aliases))(DATA))
    (call,) = driver.take_calls()["cuLaunchKernelEx"]
    operand_address, result_address = as_integers(call)
    assert result_address == result.unsafe_buffer_pointer()
    assert (operand_address == result_address) == aliased
    assert call["cluster"] is None


def test_tensor_map_follows_the_buffer_s_shape(driver):
    run(new_launch([128, 128], MAP, dataclasses.replace(MAP, round_to_tf32=True)))
    plain, rounded = driver.take_calls()["cuTensorMapEncodeTiled"]
    uint32_type, tfloat32_type, swizzle_32 = 2, 11, 1
    assert plain == {
        "type": uint32_type,
        "extents": [16, 3, 5],
        "strides": [320, 64],
        "box": [8, 2, 1],
        "steps": [1, 1, 1],
        "swizzle": swizzle_32,
        "fill": 0,
    }
    assert rounded == plain | {"type": tfloat32_type}


def test_a_tensor_map_s_optional_fields(driver):
    typed = dataclasses.replace(MAP, element_type="float32", nan_fill=True, steps=(1, 2, 3))
    run(new_launch([128], typed))
    (call,) = driver.take_calls()["cuTensorMapEncodeTiled"]
    float32_type = 7
    assert (call["type"], call["fill"], call["steps"]) == (float32_type, 1, [1, 2, 3])


def test_im2col_map(driver):
    run(new_launch([128], dataclasses.replace(IM2COL, steps=(1, 2, 1))))
    assert driver.take_calls()["cuTensorMapEncodeIm2col"] == [
        {
            "extents": [16, 5, 3],
            "strides": [64, 320],
            "lower": [-1],
            "upper": [-2],
            "channels": 8,
            "pixels": 9,
            "steps": [1, 2, 1],
        }
    ]


@pytest.mark.parametrize(("rows", "cleared"), [(2047, 1 << (64 + 21)), (2048, 0)])
def test_the_driver_s_unsafe_bit_is_cleared_below_128_kib(driver, rows, cleared):
    run(new_launch([128], MAP), np.zeros((rows, 1, 16), np.float32))
    assert as_integers(driver.take_calls()["cuLaunchKernelEx"][0]) == [2**1024 - 1 - cleared]


def test_each_device_is_set_up_once_and_gets_its_own_persistent_grid(driver):
    launch = new_launch([], cluster=(2, 1, 1), shared_bytes=100_000, persistent=True)
    for device in jax.devices("cpu") * 2:
        run(launch, jax.device_put(DATA, device))
    calls = driver.take_calls()
    grids = [(call["device"], call["grid"][0]) for call in calls["cuLaunchKernelEx"]]
    assert grids == [(0, 20), (1, 22), (2, 24), (3, 26)] * 2
    assert [call["device"] for call in calls["cuKernelSetAttribute"]] == [0, 1, 2, 3]
    assert [call["device"] for call in calls["cuFuncLoad"]] == [0, 1, 2, 3]
    assert len(calls["cuLibraryLoadData"]) == 1
    assert len(calls["cuOccupancyMaxActiveClusters"]) == 4
    run(dataclasses.replace(launch, grid=(6, 1, 1)))
    assert driver.take_calls()["cuLaunchKernelEx"][0]["grid"] == [6, 1, 1]


def test_a_call_is_prepared_once_on_each_device_of_its_program(driver):
    launch = new_launch([])
    mesh = jax.make_mesh((4,), ("x",), devices=jax.devices("cpu"))
    step = jax.shard_map(
        lambda x: launch([x], [x])[0], mesh=mesh, out_specs=jax.P(), check_vma=False
    )
    step, data = jax.jit(step), jax.device_put(DATA, jax.NamedSharding(mesh, jax.P()))
    step(data).block_until_ready()
    assert sorted(call["device"] for call in driver.take_calls()["cuFuncLoad"]) == [0, 1, 2, 3]
    step(data).block_until_ready()
    # Each launch asks for its device, and so would each prepare stage that did not return at once.
    assert len(driver.take_calls()["cuCtxGetDevice"]) == 4


def test_a_program_that_failed_to_prepare_can_run_again(driver):
    launch = new_launch([])
    step = jax.jit(lambda x: launch([x], [x]))
    driver.fail("cuFuncLoad", "CUDA_ERROR_OUT_OF_MEMORY")
    with pytest.raises(LaunchFailed, match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(step(DATA))
    driver.fail("")
    jax.block_until_ready(step(DATA))
    assert len(driver.take_calls()["cuLaunchKernelEx"]) == 1


def test_a_program_compiles_and_serialises_without_a_driver():
    """This one goes through the installed launcher, as it is registered with the CUDA plugin."""
    launch, card = new_launch([]), jax.sharding.make_single_device_sharding(absent_card(major=9))
    compiled = jax.jit(lambda x: launch([x], [x]), out_shardings=card).lower(spec(8)).compile()
    assert launch.cubin in serialize_executable.serialize(compiled)[0]


def test_a_call_that_was_never_instantiated_runs(driver, monkeypatch):
    """XLA loads an executable that release 0.1.0 left in JAX's compilation cache in this way."""
    monkeypatch.setattr(launcher, "TARGET", "launch_without_state")
    jax.ffi.register_ffi_target(launcher.TARGET, driver.stages["execute"], "cpu")
    launch = new_launch([], shared_bytes=1000, persistent=True)
    for _ in range(2):
        run(launch)
    calls = driver.take_calls()
    assert len(calls.pop("cuLaunchKernelEx")) == 2
    for call in "cuFuncLoad", "cuKernelSetAttribute", "cuOccupancyMaxActiveClusters":
        assert len(calls[call]) == 1


@pytest.mark.parametrize(
    ("change", "device"),
    [({"cubin": b"#"}, 0), ({"shared_bytes": 8}, 0), ({"persistent": True}, 0), ({}, 1)],
)
def test_the_execute_stage_never_makes_up_for_the_prepare_stage(driver, change, device):
    launch = new_launch([])
    run(launch)
    driver.skip_prepare(True)
    with pytest.raises(LaunchFailed, match=r"INTERNAL: .* did not run the call's prepare stage"):
        run(dataclasses.replace(launch, **change), jax.device_put(DATA, jax.devices("cpu")[device]))


def test_many_threads_on_many_devices(driver):
    """They race to load one kernel, and need different amounts of shared memory."""
    launch = new_launch([4], uint32(0))

    def work(i):
        mine = dataclasses.replace(launch, parameters=(uint32(i),), shared_bytes=1000 * (i + 1))
        data = jax.device_put(DATA, jax.devices("cpu")[i % 4])
        for _ in range(100):
            run(mine, data)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    calls = driver.take_calls()
    seen = [(*as_integers(c), c["device"], c["shared_bytes"]) for c in calls["cuLaunchKernelEx"]]
    assert sorted(seen) == [(i, i % 4, 1000 * (i + 1)) for i in range(8) for _ in range(100)]
    assert len(calls["cuLibraryLoadData"]) - len(calls.get("cuLibraryUnload", [])) == 1


@pytest.mark.parametrize("device", [0, 1])
def test_a_device_that_is_setting_up_holds_up_no_other_launch(driver, device):
    """Its queue may be waiting for that launch, as in a pipeline across devices."""
    launch = new_launch([], persistent=True)
    first, second = (jax.device_put(DATA, jax.devices("cpu")[i]) for i in (device, 1))
    other = dataclasses.replace(launch, persistent=device == 0)
    if device == 1:
        run(other, first)
        driver.take_calls()
    driver.stall(1)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(run, launch, second)
        while "cuOccupancyMaxActiveClusters" not in driver.take_calls() and not stalled.done():
            time.sleep(0.01)
        run(other, first)
        stalled.result()
    assert len(driver.take_calls()["cuLaunchKernelEx"]) == 2


@pytest.mark.parametrize(
    "call",
    [
        "cuStreamGetCtx",
        "cuCtxPushCurrent",
        "cuLibraryLoadData",
        "cuLibraryGetKernel",
        "cuKernelGetParamInfo",
        "cuKernelGetFunction",
        "cuFuncLoad",
        "cuTensorMapEncodeTiled",
        "cuTensorMapEncodeIm2col",
        "cuDriverGetVersion",
        "cuCtxGetDevice",
        "cuKernelGetAttribute",
        "cuDeviceGetAttribute",
        "cuKernelSetAttribute",
        "cuOccupancyMaxActiveClusters",
        "cuLaunchKernelEx",
    ],
)
@pytest.mark.parametrize(
    ("error", "status"),
    [("CUDA_ERROR_UNKNOWN", "INTERNAL"), ("CUDA_ERROR_OUT_OF_MEMORY", "RESOURCE_EXHAUSTED")],
)
def test_a_driver_error_names_the_call_and_a_retry_works(driver, call, error, status):
    launch = new_launch([128, 128], MAP, IM2COL, shared_bytes=100_000, persistent=True)
    driver.fail(call, error)
    with pytest.raises(LaunchFailed, match=f"{status}: .*launch probe: {call} failed with {error}"):
        run(launch)
    driver.fail("")
    run(launch)
    calls = driver.take_calls()
    assert len(calls["cuLaunchKernelEx"]) == 1
    assert len(calls["cuLibraryLoadData"]) - len(calls.get("cuLibraryUnload", [])) == 1


def integers(*values):
    return np.array(values, np.int64)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"cubin": b"128 8"}, "checksum does not match"),
        ({"grid": None}, "attribute grid is missing"),
        ({"grid": "wide"}, "attribute grid is missing or has the wrong type"),
        ({"grid": integers(1, 1)}, "needs 3 sizes, not 2"),
        ({"block": integers(1, 0, 1)}, "attribute block is 0, outside 1 to"),
        ({"block": integers(513, 1, 1)}, "513 threads, but its registers and .* allow 512"),
        ({"block": integers(2**22, 2**21, 2**21)}, "block has 2.31 or more in all"),
        ({"kernel": b"probe\0\xff"}, r"launch probe\\x00\\xff: its name holds a zero byte"),
        ({"shared_bytes": np.int64(100_001)}, "and 1000 of static, but .* can have 101000"),
        ({"cluster": integers(3, 1, 1)}, "grid of 64 is not a multiple of its cluster of 3"),
        ({"parameter_count": np.int64(1)}, "cuLaunchKernelEx failed with CUDA_ERROR_INVALID_VALUE"),
        (
            {"parameter_count": np.int64(3), "p2_kind": "bytes", "p2_value": b"1"},
            "takes 2 parameters, but was given 3",
        ),
        ({"p1_kind": None}, "attribute p1_kind is missing"),
        ({"p1_kind": "pointer"}, "parameter 1 takes 4 bytes, but was given 8"),
        ({"p1_kind": "texture"}, "unknown parameter kind 'texture'"),
        ({"p1_buffer": np.int64(2)}, "p1_buffer is 2, outside 0 to 1"),
        ({"p1_axis": np.int64(-1)}, "p1_axis is -1, outside 0 to 2"),
        ({"p0_axes": integers(2, 0, 0)}, "each of its buffer's 3 axes once"),
        ({"p0_axes": integers(2, 0)}, "each of its buffer's 3 axes once"),
        ({"p0_axes": integers(0, 1, 2)}, "contiguous axis, not axis 0"),
        ({"p0_box": integers(8, 2)}, "box of rank 2"),
        ({"p0_box": integers(8, 257, 1)}, "sides of 1 to 256, not 257"),
        ({"p0_box": integers(3, 1, 1)}, "multiple of 16 bytes, not 12"),
        ({"p0_box": integers(16, 1, 1)}, "64 bytes exceed its swizzle of 32"),
        ({"p0_steps": integers(1, 1)}, "of rank 3 has 2 steps"),
        ({"p0_steps": integers(1, 9, 1)}, "steps of 1 to 8, not 9"),
        ({"p0_element_type": "float16"}, "float16 elements cannot describe 4-byte ones"),
        ({"p0_element_type": "posit"}, "no element type 'posit'"),
        ({"p0_nan_fill": np.int64(1)}, "only floating-point elements can be filled with NaN"),
        ({"p0_swizzle_bytes": np.int64(48)}, "swizzle is 0, 32, 64 or 128 bytes, not 48"),
        ({"p0_l2_promotion_bytes": np.int64(1)}, "promotion is 0, 64, 128 or 256 bytes, not 1"),
    ],
)
def test_damaged_attributes_are_refused_with_the_rule(driver, damage, message):
    attributes = new_launch([128, 4], MAP, Dimension(0, 0)).attributes() | damage
    call = jax.ffi.ffi_call(launcher.TARGET, spec(1))
    with pytest.raises(LaunchFailed, match=message):
        call(DATA, **{k: v for k, v in attributes.items() if v is not None}).block_until_ready()
    assert "cuLaunchKernelEx" not in driver.take_calls()


@pytest.mark.parametrize(
    ("parameter", "size", "shape", "message"),
    [
        (MAP, 128, (3, 5, 15), "strides are multiples of 16 bytes below 2.40, not 300"),
        (MAP, 128, (3, 0, 16), "sides of 1 to 2.32, not 0"),
        (MAP, 128, (1, 1, 1, 1, 1, 16), "rank 1 to 5, not 6"),
        (dataclasses.replace(IM2COL, axes=(1, 0)), 128, (3, 16), "rank 3 to 5, not 2"),
        (dataclasses.replace(IM2COL, lower_corner=(0, 0)), 128, (3, 5, 16), "corner of rank 2"),
        (dataclasses.replace(IM2COL, upper_corner=(32768,)), 128, (3, 5, 16), "32767, not 32768"),
        (dataclasses.replace(IM2COL, pixels=1025), 128, (3, 5, 16), "1024 pixels, not 1025"),
        (dataclasses.replace(IM2COL, channels=260), 128, (3, 5, 16), "256 channels, not 260"),
        (IM2COL, 128, (3, 1, 16), "corners leave no pixel"),
        (Dimension(0, 1), 4, (0, 2**31), "2147483648 is not below 2.31"),
    ],
)
def test_buffers_that_break_a_rule_are_refused(driver, parameter, size, shape, message):
    with pytest.raises(LaunchFailed, match=message):
        jax.block_until_ready(
            new_launch([size], parameter)([np.zeros(shape, np.float32)], [spec(1)])
        )


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint2, jnp.float4_e2m1fn])
def test_a_tensor_map_of_packed_elements_is_refused(driver, dtype):
    """At a byte each, it would reach past the end of the buffer."""
    with pytest.raises(LaunchFailed, match="elements are whole bytes"):
        run(new_launch([128], TiledTensorMap(0, (1, 0), (16, 1))), np.zeros((2, 32), dtype))
