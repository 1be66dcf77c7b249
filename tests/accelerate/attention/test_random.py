"""Attentions written at random, some of them wrongly, give the plain function's results."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.accelerate.attention.checks import trained
from tests.accelerate.checks import normal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_float32")]

LEAST = np.finfo(np.float32).min
# Each keeps the shapes, since there are as many keys as queries, and as many groups as members.
MISTAKES = ("softmax over queries", "transposed mask", "values by tile", "transposed weights")
LENGTH, HEAD_SIZE = 5, 8


def shifted(scores, axis):
    """The plain gradient of a maximum is NaN wherever XLA recomputes a score with other bits."""
    return scores - jax.lax.stop_gradient(scores.max(axis, keepdims=True))


def written_out(scores, axis):
    weights = jnp.exp(shifted(scores, axis))
    return weights * (1 / weights.sum(axis, keepdims=True))


SOFTMAXES = (
    jax.nn.softmax,
    written_out,
    lambda x, axis: jnp.exp(jax.nn.log_softmax(x, axis)),
    lambda x, axis: jnp.exp(x - jax.nn.logsumexp(x, axis, keepdims=True)),
)
MASKS = (
    lambda i, j, ids: j <= i,
    lambda i, j, ids: (j <= i) & (i - j < 2),
    lambda i, j, ids: np.tril(np.ones((LENGTH, LENGTH), bool), 1),
    lambda i, j, ids: (ids[..., :, None] == ids[..., None, :]) & (j <= i),
    lambda i, j, ids: j <= ids.max(-1)[..., None, None],
)
# Only a finite fill gives gradients that can be compared in a row that sees nothing.
EMPTYING = lambda i, j, ids: (j <= i) & (ids[..., None, :] > 0)  # noqa: E731
MASKINGS = (
    lambda s, mask, fill: jnp.where(mask, s, fill),
    lambda s, mask, fill: jnp.where(~mask, fill, s),
    lambda s, mask, fill: s + jnp.where(mask, 0, fill),
)


class Author:
    """Makes each decision once, so that every trace of `attend` is the same."""

    def __init__(self, seed):
        self.seed, draw = seed, random.Random(seed)
        self.mistake = MISTAKES[seed // 3 % len(MISTAKES)] if seed % 3 == 2 else None
        self.batch = draw.choice(["", "a", "ab"])
        self.heads = "n" if self.mistake else draw.choice(["", "n", "n", "n"])
        self.group = 2 if self.mistake else draw.choice([1, 2])
        self.sizes = {"a": 2, "b": 3, "n": 2, "g": self.group, "h": HEAD_SIZE}
        self.sizes |= {"t": LENGTH, "s": LENGTH}

    def arguments(self):
        labels = [self.batch + x for x in ("t" + self.heads + "gh", *["s" + self.heads + "h"] * 2)]
        shapes = [[self.sizes[x] for x in each] for each in (*labels, self.batch + "t")]
        arrays = [2 * normal(*x, seed=i) for i, x in enumerate(shapes)]
        return *arrays[:3], (arrays[3] > 0).cumsum(-1, np.int32), np.float32(0.3)

    def attend(self, q, k, v, ids, slope):
        draw = random.Random(self.seed + 1)
        heads = self.heads + "g"
        own = dict.fromkeys("kv", self.heads)
        if self.mistake == "values by tile" or draw.random() < 0.5:
            heads, own = "n", dict.fromkeys("kv", "n")
            q, k, v = (x.reshape(*ids.shape, -1, HEAD_SIZE) for x in (q, k, v))
            tiles = draw.random() < 0.2
            k, v = (
                self._repeated(k, tiles),
                self._repeated(v, tiles != (self.mistake == MISTAKES[2])),
            )

        def shuffled(array, labels):
            order = draw.sample(range(len(labels)), len(labels))
            return array.transpose(order), "".join(labels[x] for x in order)

        def product(x, y, labels):
            (x, first), (y, second) = draw.sample([shuffled(*x), shuffled(*y)], 2)
            return jnp.einsum(f"{first},{second}->{labels}", x, y)

        before, after = draw.choice([(0.35, 1), (1, 0.35), (0.6, 0.6)])
        pairs = self.batch + heads + "ts"
        q, k = (q * before, f"{self.batch}t{heads}h"), (k, f"{self.batch}s{own['k']}h")
        scores = self._changed(product(q, k, pairs) / (1 / after), ids, slope, draw)
        scores, labels = shuffled(scores, pairs)
        axis = labels.index("t" if self.mistake == "softmax over queries" else "s")
        is_late = not self.mistake and draw.random() < 0.2
        # Beside a huge bias, a log-sum-exp loses the logarithm of an empty row's sum.
        softmax = draw.choice(SOFTMAXES[: 3 if self.may_be_empty else 4])
        weights = jnp.exp(shifted(scores, axis)) if is_late else softmax(scores, axis)
        if self.mistake == "transposed weights":
            labels = labels.translate(str.maketrans("ts", "st"))
        rows = "".join(draw.sample(sorted({*pairs} - {"s"}), len(pairs) - 1))
        out = product((weights, labels), (v, f"{self.batch}s{own['v']}h"), rows + "h")
        return out / jnp.einsum(f"{labels}->{rows}", weights)[..., None] if is_late else out

    def _repeated(self, array, tiles):
        return jnp.tile(array, (self.group, 1)) if tiles else jnp.repeat(array, self.group, -2)

    def _changed(self, scores, ids, slope, draw):
        i, j = jnp.arange(LENGTH)[:, None], jnp.arange(LENGTH)
        ids = jnp.expand_dims(ids, range(ids.ndim - 1, scores.ndim - 2))
        if draw.random() < 0.3:
            scores = 2 * jnp.tanh(scores / 2)
        if draw.random() < 0.3:
            scores += slope * jnp.arange(scores.shape[-3])[:, None, None] * (j - i)
        self.may_be_empty = draw.random() < 0.3 or self.mistake is not None
        if not self.may_be_empty and draw.random() < 0.2:
            return scores
        mask = draw.choice([EMPTYING] if self.may_be_empty else MASKS)(i, j, ids)
        mask = mask.mT if self.mistake == "transposed mask" else mask
        fill = draw.choice([LEAST, -1e9, -30.0, *[-np.inf] * (not self.may_be_empty)])
        return draw.choice(MASKINGS)(scores, mask, fill)


@pytest.mark.parametrize("seed", range(12))
def test_it_gives_the_same_values_and_gradients(seed):
    author = Author(seed)
    found = trained(author.attend, *author.arguments()).assert_same(2e-5)
    if author.mistake in ("softmax over queries", "transposed weights"):
        assert not found.attentions
    else:
        found.assert_found(LENGTH, LENGTH)
