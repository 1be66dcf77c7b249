"""Random training steps, each of which must give under `accelerate` what it gives without."""

import collections
import contextlib
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from tests.accelerate.checks import EXACT, ours_in
from tests.helpers import BF16, F32
from tests.sharding.stand_in import stand_in_for_kernels
from tests.soak import layers
from tests.soak.layers import Batch, one_of

# Our distance from the float32 result may be this many times the plain program's.
_ALLOWED = 3


class Program(NamedTuple):
    loss: Callable[..., Any]
    """Of the weights, the batch and the dtype. It also returns each token's loss."""
    weights: Any
    batch: Batch
    is_inside_grad: bool
    """Where `accelerate` goes."""


def block(rng, width):
    """A layer with its norm and its residual, in one of the bodies that `accelerate` enters."""
    kinds = [layers.attention] * 3 + [layers.feed_forward] * 3 + [layers.experts, layers.quantised]
    (norm_weights, norm), (weights, layer) = layers.norm(rng, width), rng.choice(kinds)(rng, width)
    is_norm_first = rng.random() < 0.7

    def apply(weights, x, batch):
        if is_norm_first:
            return x + layer(weights["layer"], norm(weights["norm"], x, batch), batch)
        return norm(weights["norm"], x + layer(weights["layer"], x, batch), batch)

    saving = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    body = one_of(rng, lambda f: f, lambda f: f, jax.jit, jax.checkpoint, saving)(apply)
    weights = {"norm": norm_weights, "layer": weights}
    if rng.random() < 0.7:
        return weights, body

    def loop(stacks, x, batch):
        return jax.lax.scan(lambda x, weights: (body(weights, x, batch), None), x, stacks)[0]

    return jax.tree.map(lambda w: np.stack([w, np.flip(w)]), weights), loop


def drawn(seed, number):
    rng = np.random.default_rng([seed, number])
    width, classes = one_of(rng, 64, 128), one_of(rng, 200, 256, 333)
    shape = one_of(rng, 1, 2, 3), one_of(rng, 24, 37, 64, 136)
    blocks = [block(rng, width) for _ in range(rng.integers(1, 4))] + [layers.norm(rng, width)]
    head_weights, head = layers.cross_entropy(rng, classes)
    is_tied, has_float32_weights, is_inside_grad = rng.random(3) < 0.4

    def loss(weights, batch, dtype):
        weights = cast(weights, dtype)
        x = weights["embedding"][batch.tokens] * width**0.5
        for own, (_, apply) in zip(weights["blocks"], blocks, strict=True):
            x = apply(own, x, batch)
        losses = head(weights["head"], x, batch, weights["embedding" if is_tied else "classes"])
        return losses.mean(), losses

    weights = {name: layers.matrix(rng, width, classes).T for name in ("embedding", "classes")}
    weights |= {"blocks": [own for own, _ in blocks], "head": head_weights}
    batch = Batch(
        tokens=rng.zipf(1.3, shape) % classes,
        labels=np.where(rng.random(shape) < 0.2, -100, rng.integers(classes, size=shape)),
        documents=np.cumsum(rng.random(shape) < 0.1, axis=1),
        experts=rng.zipf(2, shape) % layers.EXPERTS,
    )
    weights = cast(weights, F32 if has_float32_weights else BF16)
    return Program(loss, weights, batch, is_inside_grad)


def cast(tree, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def step_of(program, dtype, wrap=lambda f: f):
    inner, outer = (wrap, lambda f: f) if program.is_inside_grad else (lambda f: f, wrap)

    def step(weights, batch):
        loss = inner(functools.partial(program.loss, dtype=dtype))
        gradients, losses = jax.grad(loss, has_aux=True, allow_int=True)(weights, batch)
        return losses, jax.tree.map(lambda x: x if is_float(x) else None, gradients)

    return outer(step)


def faults(found, plain, exact):
    """Names each result that is not finite, or is further from `exact` than rounding explains."""
    found, plain, exact = (dict(jax.tree.leaves_with_path(x)) for x in (found, plain, exact))
    for path, expected in exact.items():
        name = jax.tree_util.keystr(path)
        if jax.typeof(found[path]) != jax.typeof(plain[path]):
            yield f"{name} is {jax.typeof(found[path])}, not {jax.typeof(plain[path])}"
            continue
        ours, theirs = (np.abs(np.asarray(x[path], F32) - expected) for x in (found, plain))
        # The largest error shows one bad element, and the mean a small error in all of them.
        for measure in np.max, np.mean:
            limit = _ALLOWED * measure(theirs) + 2.0**-8 * measure(np.abs(expected))
            if not measure(ours) <= limit:
                yield f"{name}: {measure.__name__} error {measure(ours):.3g}, over {limit:.3g}"


@contextlib.contextmanager
def kernels(on_xla):
    """Every op is rewritten, however small. With no GPU, the kernels run in the simulator."""
    interpret = not on_xla and jax.default_backend() == "cpu"
    with pytest.MonkeyPatch.context() as patch:
        if on_xla:
            stand_in_for_kernels(patch)
        with gm.options(implementation="cuda", interpret=interpret):
            yield


def run(program, on_xla, wrap=gm.accelerate):
    """Returns the program's faults, and how often each of our ops is in it."""
    arguments = program.weights, program.batch
    options = EXACT if jax.default_backend() == "cpu" else None
    with jax.default_matmul_precision("highest"):
        exact = jax.jit(step_of(program, F32))(cast(program.weights, F32), program.batch)
    plain = jax.jit(step_of(program, BF16), compiler_options=options)(*arguments)
    with kernels(on_xla):
        traced = jax.jit(step_of(program, BF16, wrap)).trace(*arguments)
        found = traced.lower().compile(options)(*arguments)
    return list(faults(found, plain, jax.device_get(exact))), ours_in(traced.jaxpr)


def run_by_number(settings, number):
    try:
        return run(drawn(settings.seed, number), settings.xla)
    except Exception as error:  # It fails this program, and the rest go on.
        return [f"{type(error).__name__}: {error}"], {}
    finally:
        jax.clear_caches()


def main(settings):
    numbers, failed, ops = settings.only or range(settings.count), [], collections.Counter()
    passed, pool = 0, ProcessPoolExecutor(settings.workers, multiprocessing.get_context("spawn"))
    with contextlib.suppress(KeyboardInterrupt):
        outcomes = pool.map(functools.partial(run_by_number, settings), numbers)
        for number, (found, own_ops) in zip(numbers, outcomes, strict=True):
            print(f"program {number}: " + ("\n  ".join(["FAILED", *found]) if found else "passed"))
            passed += not found
            failed += [number] * bool(found)
            ops.update(own_ops)
    pool.shutdown(wait=False, cancel_futures=True)
    print(f"{passed} of {len(numbers)} passed. Our ops in them: {dict(ops)}")
    if failed:
        print("Replay with: --seed", settings.seed, "--only", *failed)
    return passed == len(numbers)
