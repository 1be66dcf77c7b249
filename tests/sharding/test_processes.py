import json
import os
import socket
import subprocess
import sys

import pytest

from tests.helpers import ROOT, needs_cuda_tools, run_python

pytestmark = [needs_cuda_tools, pytest.mark.slow]


def run_workers(devices, *arguments_of_each):
    # A proxy would take the coordinator's connection away from loopback.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.sharding.worker", *map(str, arguments)],
            env=environment,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for arguments in arguments_of_each
    ]
    try:
        outputs = [worker.communicate(timeout=240)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers] == [0] * len(workers)
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_two_processes_share_a_layer(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for report in run_workers(2, *((tmp_path / str(i), address, i) for i in range(2))):
        assert report["devices"] == 2
        assert report["launched"].count([[12, 20], [20, 56]]) == 2


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    (first,), (second,) = (run_workers(4, [tmp_path]) for _ in range(2))
    assert (first["hits"], second["hits"]) == (0, 2)
    # XLA no longer calls back for the three products on Auto axes.
    assert (len(first["launched"]), len(second["launched"])) == (6, 3)


def test_two_auto_axes_beside_a_manual_one():
    """There XLA counts the devices in the order of the result's axes. It takes eight to show."""
    code = """
        import jax, pytest
        import jax_gpumem as gm
        from tests.helpers import F32, assert_same, integers
        from tests.sharding.stand_in import stand_in_for_kernels

        launched, P = stand_in_for_kernels(pytest.MonkeyPatch()), jax.P

        def local(x, w):
            x, w = jax.lax.with_sharding_constraint((x, w), (P("c", "b"), P("b")))
            product = gm.matmul(x, w, implementation="cuda")
            return jax.lax.with_sharding_constraint(product, P("c", "b"))

        x, w = integers((24, 40), F32, 1), integers((40, 56), F32, 2)
        with jax.set_mesh(jax.make_mesh((2, 2, 2), (*"abc",), (jax.sharding.AxisType.Auto,) * 3)):
            f = jax.shard_map(local, axis_names={"a"}, in_specs=(P("a"), P()), out_specs=P("a"))
            assert_same(jax.jit(f)(x, w), x @ w)
        print(launched)
    """
    printed = run_python(code, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=8)
    assert printed.strip() == "[[(6, 20), (20, 56)]]"
