"""Launches a mix of kernels from many threads, and compares every result's bits on the device."""

import concurrent.futures
import faulthandler
import functools
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cuda import launcher
from tests.conv.forms import Form
from tests.fp8.reference import E4M3
from tests.helpers import BF16, F32, assert_same, integers, on_cpu, spec
from tests.soak import memory

# An op's calls in one program, each on operands of its own, so that Python is not the limit.
_CALLS = 4
_STEPS_IN_FLIGHT = 32
_MIB = 2**20
# Over 100,000 launches, a leak of the smallest allocation in each would pass these.
_ALLOWED_GROWTH = {
    memory.HEAP: 2 * _MIB,
    memory.RESIDENT: 16 * _MIB,
    memory.POOL: _MIB,
    memory.CARD: 0,
}


def _product(**fields):
    product = functools.partial(gm.matmul, config=gm.GemmConfig(**fields))
    return product, spec(264, 520), spec(520, 392)


def _workloads():
    """By name, a function and the types of its operands."""
    form, rows = Form((9, 11), (3, 3), (64, 64)), spec(300, 136)
    sizes, ids = np.int32([70, 0, 131, 90]), np.arange(300, dtype=np.int32) * 7 % 23

    def fused(a, b, residual):
        return gm.fused_matmul(a, b, lambda acc: jax.nn.relu(acc) + residual)

    def scaled(a, b):
        scales = np.full((136, 2), 0.5, F32)
        return gm.scaled_matmul(a, b, scales, scales)

    return {
        "persistent": _product(),
        "ping-pong": _product(tile_n=128, ping_pong=True),
        "split K": _product(tile_m=64, tile_n=64, cluster_m=1, cluster_k=2, split_k=2),
        "mma.sync": _product(tile_m=64, tile_n=64, cluster_m=1, mma_sync=True),
        "fused": (fused, rows, spec(136, 136), rows),
        "ragged": (lambda x, w: gm.ragged_dot(x, w, sizes), rows, spec(4, 136, 72)),
        "fp8": (scaled, *[spec(136, 256, dtype=E4M3)] * 2),
        "convolution": (form.through(gm), *(spec(*shape, dtype=BF16) for shape in form.shapes)),
        "transpose": (gm.transpose, spec(264, 392)),
        "segment_sum": (lambda x: gm.segment_sum(x, ids, 23), rows),
    }


class Workload:
    """One op, compiled but not yet launched."""

    def __init__(self, function, *types, implementation, graphs=False):
        def results(operands):
            return [function(*one) for one in operands]

        def step(operands, expected, changed):
            found = results(operands)
            for pair in zip(found, expected, strict=True):
                changed += jnp.not_equal(*map(_bits, pair)).sum(dtype=np.uint32)
            return found, changed

        seeds, rng = iter(range(99)), np.random.default_rng(0)
        exact = [[integers(x.shape, x.dtype, next(seeds)) for x in types] for _ in range(_CALLS)]
        # Unlike integers, these show a change in the order of a sum.
        noisy = jax.tree.map(lambda x: rng.standard_normal(x.shape).astype(x.dtype), exact)
        with gm.options(implementation="xla"):
            self.exact_results = on_cpu(results, exact)
        self.exact, self.noisy, self.expected, self.zero = jax.device_put(
            (exact, noisy, self.exact_results, np.uint32(0))
        )
        with gm.options(implementation=implementation):
            lowered = jax.jit(step).lower(self.exact, self.expected, self.zero)
        # The replay of a CUDA graph would not reach the launcher.
        self.step = lowered.compile({} if graphs else {"xla_gpu_enable_command_buffer": ""})
        text = f'custom_call_target="{launcher.TARGET}"'
        self.launches = _CALLS if implementation == "xla" else self.step.as_text().count(text)
        assert self.launches >= _CALLS, f"the program has only {self.launches} launches"

    def check_values(self):
        assert_same(self.step(self.exact, self.expected, self.zero)[0], self.exact_results)

    def record_bits(self):
        self.expected, _ = self.step(self.noisy, self.expected, self.zero)


def _bits(x):
    return jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")


class Crew:
    """Threads that last for the whole run. If one stalls, the process shows where, and ends."""

    def __init__(self, size, patience):
        self.size, self.patience = size, patience
        self.pool = concurrent.futures.ThreadPoolExecutor(size)
        self.barrier = threading.Barrier(size)
        self.launches = [0] * size

    def together(self, work):
        def start(thread):
            self.barrier.wait()
            return work(thread)

        futures, seen = [self.pool.submit(start, i) for i in range(self.size)], None
        while not all(future.done() for future in futures):
            # One stalled thread soon stops the count, since the others have only their own share.
            if seen != (seen := sum(self.launches)):
                faulthandler.dump_traceback_later(self.patience, exit=True, file=sys.__stderr__)
            concurrent.futures.wait(futures, timeout=0.5)
        faulthandler.cancel_dump_traceback_later()
        return [future.result() for future in futures]

    def launch(self, workloads, count):
        """Returns, for each workload, how many elements differed from their first bits."""

        def work(thread):
            changed, goal = [x.zero for x in workloads], self.launches[thread] + count / self.size
            steps = 0
            while self.launches[thread] < goal:
                i = (thread + steps) % len(workloads)
                one = workloads[i]
                _, changed[i] = one.step(one.noisy, one.expected, changed[i])
                self.launches[thread] += one.launches
                steps += 1
                if steps % _STEPS_IN_FLIGHT == 0:
                    changed[i].block_until_ready()
            return list(map(int, changed))

        return np.sum(self.together(work), axis=0)


def run(workloads, launches, crew):
    """Returns the changed elements by workload, and the memory in use at three times."""
    for one in workloads:  # Each thread finds the kernel unloaded.
        crew.together(lambda _, one=one: one.check_values())
        one.record_bits()
    changed = crew.launch(workloads, launches // 10)
    crew.launches, samples = [0] * crew.size, [memory.in_use()]
    for _ in range(2):
        changed += crew.launch(workloads, launches / 2)
        samples.append(memory.in_use())
    return changed, samples


def grown(samples):
    first, *_, last = samples
    return [kind for kind in first if last[kind] - first[kind] > _ALLOWED_GROWTH[kind]]


def main(settings):
    """Whether no bit changed and no memory grew."""
    start, named = time.monotonic(), _workloads()
    keywords = {"implementation": "xla" if settings.xla else "cuda", "graphs": settings.graphs}
    with concurrent.futures.ThreadPoolExecutor(len(named)) as pool:
        workloads = list(pool.map(lambda x: Workload(*x, **keywords), named.values()))
    print(f"{time.monotonic() - start:.0f} s: compiled {', '.join(named)}")
    crew = Crew(settings.threads, settings.patience)
    try:
        changed, samples = run(workloads, settings.launches, crew)
    finally:
        print(
            f"{time.monotonic() - start:.0f} s: {sum(crew.launches)} launches after the warm-up,"
            f" from {crew.size} threads on {jax.devices()[0].device_kind}"
        )
    print("Changed elements:", {x: int(y) for x, y in zip(named, changed, strict=True) if y} or 0)
    print(f"{'KiB in use':20}", *(f"{x:>10}" for x in ("warm", "halfway", "end", "growth")))
    for kind in samples[0]:
        values = [sample[kind] // 1024 for sample in samples]
        print(f"{kind:20}", *(f"{x:10}" for x in (*values, values[-1] - values[0])))
    for kind in grown(samples):
        print(f"FAILED: {kind} grew by more than {_ALLOWED_GROWTH[kind] // 1024} KiB")
    return not changed.any() and not grown(samples)
