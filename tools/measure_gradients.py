"""How far the example models' gradients are from float32's, plain and under `accelerate`.

All three get the same weights and batches. That is done again after some training, because a fresh
model's attention and predictions are nearly uniform, which hides some kinds of rounding.
It needs a large GPU, and has run only on an H200.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_gpumem as gm
from jax_gpumem.bench._examples import example
from jax_gpumem.bench._threads import compiling_threads

steps = example("steps")
# XLA's products are then cuBLAS's. Its tuner would pick other kernels, and roundings, in each run.
_WITHOUT_TUNING = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Model(NamedTuple):
    workload: Any
    parts: int = 1
    """Float32 takes the batch in this many parts, to fit the card."""


MODELS = {
    "gpt2": Model(steps.FULL_SIZE["gpt2"], parts=4),
    "vit": Model(steps.FULL_SIZE["vit"], parts=2),
    "llama 1b": Model(steps.FULL_SIZE["llama 1b"], parts=4),
    # XLA copies every row for each expert, so the plain model has room for a quarter of the tokens.
    "64 experts": Model(
        steps.language_modelling(steps.FULL_SIZE["64 experts"].model, 2, 2048), parts=2
    ),
    "lora": Model(steps.FULL_SIZE["lora"], parts=4),
}


@dataclasses.dataclass(frozen=True)
class Errors:
    """Euclidean norms, by the name of the weight."""

    exact: dict[str, float]
    """Of the float32 gradient."""
    plain: dict[str, float]
    ours: dict[str, float]
    """These two are of the differences from it."""

    @property
    def ratio(self) -> float:
        """Our error over the plain one, in the whole gradient."""
        return _joined(self.ours) / _joined(self.plain)

    @property
    def ratios(self) -> dict[str, float]:
        """The same for each weight, but for those in which neither has any error."""
        pairs = {name: (x, self.plain[name]) for name, x in self.ours.items()}
        return {name: np.divide(*pair) for name, pair in pairs.items() if any(pair)}

    def __str__(self) -> str:
        ours, plain = (_joined(x) / _joined(self.exact) for x in (self.ours, self.plain))
        worst = max(self.ratios, key=self.ratios.__getitem__)
        return (
            f"ours {ours:.3%}, plain {plain:.3%}, ratio {self.ratio:.3f}; by weight, median"
            f" {np.median([*self.ratios.values()]):.3f} and most {self.ratios[worst]:.3f} ({worst})"
        )


class Comparison:
    """A model's three programs. Making it compiles them."""

    def __init__(self, model: Model) -> None:
        jax.devices()  # As in a program that has made its arrays, `accelerate` then knows the card.
        workload, key = model.workload, jax.eval_shape(jax.random.key, 0)
        state, batch = workload.argument_types()
        lowered = [
            jax.jit(workload.initial_state).lower(key),
            jax.jit(workload.batch).lower(key),
            jax.jit(gm.accelerate(workload.step)).lower(state, batch),
            jax.jit(functools.partial(_gradient, workload.step)).lower(state, batch),
            jax.jit(functools.partial(exact_gradient, model)).lower(state, batch),
        ]
        with compiling_threads() as pool:
            programs = pool.map(lambda x: x.compile(_WITHOUT_TUNING), lowered)
        self._initial_state, self._batch, self._step, self._plain, self._exact = programs

    def errors(self, after_steps: Sequence[int], batches: int) -> Iterator[Errors]:
        """After each number of steps, over that many `batches` which training has not seen."""
        state_key, training_key, unseen_key = jax.random.split(jax.random.key(0), 3)
        state = self._initial_state(state_key)
        for step in range(max(after_steps) + 1):
            if step in after_steps:
                unseen = map(self._batch, jax.random.split(unseen_key, batches))
                yield self._errors_at(state, unseen)
            state, _ = self._step(state, self._batch(jax.random.fold_in(training_key, step)))

    def _errors_at(self, state: Any, batches: Iterable[Any]) -> Errors:
        def norms(batch: Any) -> Any:
            exact = self._exact(state, batch)
            plain = _distances(self._plain(state, batch), exact)
            ours = _distances(_gradient(self._step, state, batch), exact)
            return jax.device_get((_distances(None, exact), plain, ours))

        joined = jax.tree.map(lambda *xs: float(np.linalg.norm(xs)), *map(norms, batches))
        return Errors(*joined)


def _gradient(step: Callable[..., Any], state: Any, batch: Any) -> Any:
    """Up to a factor, it is Adam's first moment after a step from zeros."""
    weights, moments = state
    (_, (adam, *_)), _ = step((weights, jax.tree.map(jnp.zeros_like, moments)), batch)
    return adam.mu


def exact_gradient(model: Model, state: Any, batch: Any) -> Any:
    def widened(x: jax.Array) -> jax.Array:
        return x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x

    def add(total: Any, part: Any) -> Any:
        gradient = _gradient(step, state, part)
        return jax.tree.map(lambda x, y: x + y / model.parts, total, gradient), None

    state, batch = jax.tree.map(widened, (state, batch))
    parts = jax.tree.map(lambda x: x.reshape(model.parts, -1, *x.shape[1:]), batch)
    zeros = jax.tree.map(jnp.zeros_like, state[1][0].mu)
    with _in_float32(model.workload) as step:
        return jax.lax.scan(add, zeros, parts)[0]


@contextlib.contextmanager
def _in_float32(workload: Any) -> Iterator[Callable[..., Any]]:
    """Gives the step, which within the block computes in float32 at the highest precision."""
    if isinstance(model := workload.model, example("gpt2").Gpt2):
        workload = steps.training(model.copy(dtype="float32"), workload.batch, steps.cross_entropy)
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.default_matmul_precision("highest"))
        for module in "experts", "llama", "lora", "vit":
            stack.enter_context(mock.patch.object(example(module), "DTYPE", jnp.float32))
        yield workload.step


@jax.jit
def _distances(gradient: Any, exact: Any) -> dict[str, jax.Array]:
    """With no `gradient`, they are from zero."""
    differences = exact if gradient is None else jax.tree.map(jnp.subtract, gradient, exact)
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): jnp.linalg.vector_norm(x)
        for path, x in jax.tree.leaves_with_path(differences)
    }


def _joined(norms: dict[str, float]) -> float:
    return float(np.linalg.norm([*norms.values()]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--after", type=int, nargs="+", default=[0, 100], help="steps of training")
    parser.add_argument("--batches", type=int, default=4)
    parser.add_argument("--json", type=Path, help="gets every weight's errors")
    args = parser.parse_args(argv)
    if min(args.after) < 0 or args.batches < 1:
        parser.error("--after must be at least 0, and --batches at least 1")
    rows, after = [], sorted(set(args.after))
    for name in args.models:
        measured = Comparison(MODELS[name]).errors(after, args.batches)
        for count, errors in zip(after, measured, strict=True):
            print(f"{name}, after {count} steps: {errors}", flush=True)
            rows.append({"model": name, "steps": count, **dataclasses.asdict(errors)})
    if args.json:
        args.json.write_text(json.dumps(rows), encoding="utf-8")


if __name__ == "__main__":
    main()
