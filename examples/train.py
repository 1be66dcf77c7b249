"""Runs a model that is written in plain flax, with and without `accelerate`.

Without a GPU it takes a small one, and shows what would run for the full size on an H100.
"""

import argparse
import collections

import jax
from models import steps

import jax_gpumem as gm


def print_decisions(workload: steps.Workload) -> None:
    key = jax.random.key(0)
    state, batch = jax.eval_shape(workload.initial_state, key), jax.eval_shape(workload.batch, key)
    entries = gm.explain(gm.accelerate(workload.step), state, batch)
    counts = collections.Counter((x.op, x.implementation) for x in entries)
    for (op, implementation), count in sorted(counts.items()):
        print(f"{count:4} {op} on {implementation}")


def train(workload: steps.Workload, count: int) -> None:
    plain = jax.jit(workload.step, donate_argnums=0)
    accelerated = gm.accelerate(plain)

    initial_state, draw = jax.jit(workload.initial_state), jax.jit(workload.batch)
    state, other_state = (initial_state(jax.random.key(0)) for _ in range(2))
    for number in range(1, count + 1):
        batch = draw(jax.random.key(number))
        state, loss = plain(state, batch)
        other_state, other_loss = accelerated(other_state, batch)
        if number == 1 or number % 20 == 0:
            print(f"step {number:3}: loss {loss:.4f} plain, {other_loss:.4f} accelerated")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=steps.FULL_SIZE, default="gpt2")
    name = parser.parse_args().model
    has_gpu = jax.default_backend() == "gpu"
    with gm.options(arch=None if has_gpu else "sm_90a"):
        print_decisions(steps.FULL_SIZE[name])
    train((steps.FULL_SIZE if has_gpu else steps.SMALL)[name], count=100)
