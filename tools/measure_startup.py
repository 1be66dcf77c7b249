"""Times the import and the first call, each in a new process, with a cold and a warm cache."""

import json
import os
import statistics
import subprocess
import sys
import tempfile

RUNS = 3
CHILD = """
import json, time
import jax, jax.numpy as jnp

start = time.perf_counter()
import jax_gpumem as gm
imported = time.perf_counter() - start

a = jax.random.normal(jax.random.key(0), (4096, 4096), jnp.bfloat16).block_until_ready()
start = time.perf_counter()
jax.jit(gm.matmul)(a, a).block_until_ready()
called = time.perf_counter() - start
print(json.dumps([imported, called, gm.explain(gm.matmul, a, a)[0].implementation]))
"""


def run_child(cache: str) -> tuple[float, float, str]:
    # NVRTC has a cache of its own, in the driver, which would make a cold start look warm.
    environment = os.environ | {"JAX_GPUMEM_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
    return tuple(
        json.loads(subprocess.check_output([sys.executable, "-c", CHILD], env=environment))
    )


def main() -> None:
    cold, warm = [], []
    for _ in range(RUNS):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(run_child(cache))
            warm.append(run_child(cache))
    figures = {
        "import jax_gpumem, after jax": [run[0] for run in cold + warm],
        f"first call on {cold[0][2]}, cold": [run[1] for run in cold],
        f"first call on {warm[0][2]}, from the cache": [run[1] for run in warm],
    }
    for name, seconds in figures.items():
        print(f"{name}: median {statistics.median(seconds):.3f} s, worst {max(seconds):.3f} s")


if __name__ == "__main__":
    main()
