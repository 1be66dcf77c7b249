"""One process of a test: `python -m tests.sharding.worker CACHE [ADDRESS NUMBER]`.

It checks its own shards of a sharded layer and its gradients, and prints what it compiled.
"""

import functools
import json
import sys

import jax
import numpy as np
import pytest
from jax._src.lib import _jax


def main(cache, address=None, number=None):
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if address is not None:
        # Gloo would listen on the address of the host's name.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(number),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
            initialization_timeout=120,
        )
    # Only now: they start JAX's backends.
    from tests.helpers import F32, integers
    from tests.sharding import programs
    from tests.sharding.stand_in import stand_in_for_kernels

    launched, events = stand_in_for_kernels(pytest.MonkeyPatch()), []
    x, w, bias = (integers(shape, F32, 1) for shape in ((24, 40), (40, 56), (56,)))
    cases = [programs.dense_layer(programs.LAYOUTS["FSDP, row"], x, w, bias)]
    out = np.maximum(x @ w + bias, 0)
    expected = out, np.sign(out) @ w.T, x.T @ np.sign(out), np.sign(out).sum(0)

    def place(array, sharding):
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
    for types in (programs.AUTO, programs.EXPLICIT):
        with jax.set_mesh(mesh := programs.mesh_of(types)):
            arguments = programs.arguments(cases, mesh, place)
            (results,) = programs.program(cases, mesh, "cuda")(arguments)
        for result, whole in zip(results, expected, strict=True):
            for shard in result.addressable_shards:
                np.testing.assert_array_equal(shard.data, whole[shard.index])
    hits = events.count("/jax/compilation_cache/cache_hits")
    print(json.dumps({"launched": launched, "hits": hits, "devices": jax.local_device_count()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
