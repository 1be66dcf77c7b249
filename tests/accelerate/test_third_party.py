"""Models that others wrote, as PyPI has them, at small sizes and with made-up weights."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_gpumem as gm
from tests.accelerate.checks import EXACT
from tests.helpers import BF16, F32, needs_cuda_tools

pytestmark = [pytest.mark.slow, needs_cuda_tools, pytest.mark.usefixtures("takes_all")]

LENGTH, WIDTH, VOCABULARY = 24, 32, 256
TOKENS, LABELS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 2, LENGTH), dtype=np.int32)


def made_up(shapes):
    """In bfloat16. It is quicker than compiling the initialisers, and no bias is zero."""
    random = np.random.default_rng(1)

    def draw(x):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        return jnp.asarray((random.normal(size=x.shape) / (4 if x.ndim > 1 else 1)).astype(BF16))

    return jax.tree.map(draw, shapes)


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), labels).mean()


def penzai_gemma():
    """Grouped heads, rotary positions, a sliding window, a soft cap and a tied head."""
    pytest.importorskip("penzai")
    from penzai import pz
    from penzai.models.transformer.variants import llamalike_common as llama

    config = llama.LlamalikeTransformerConfig(
        num_kv_heads=2,
        query_head_multiplier=2,
        embedding_dim=WIDTH,
        projection_dim=16,
        mlp_hidden_dim=64,
        num_decoder_blocks=1,
        vocab_size=VOCABULARY,
        mlp_variant="geglu_approx",
        tie_embedder_and_logits=True,
        attention_type=llama.AttentionTypeSlidingWindowCausal(8),
        attn_logits_soft_cap=5.0,
        parameter_dtype=BF16,
        activation_dtype=BF16,
    )
    model = llama.build_llamalike_transformer(config, init_base_rng=None)

    def initial_weights(key):
        return pz.unbind_params(llama.build_llamalike_transformer(config, key), freeze=True)[1]

    def loss(weights):
        logits = pz.bind_variables(model, weights)(pz.nx.wrap(TOKENS).tag("batch", "seq"))
        return cross_entropy(logits.unwrap("batch", "seq", "vocabulary"), LABELS)

    return jax.value_and_grad(loss), made_up(jax.eval_shape(initial_weights, jax.random.key(0)))


def equimo_vit():
    """It is written for one image, and holds functions and flags among its weights."""
    pytest.importorskip("equimo")
    import equinox as eqx
    from equimo.vision.models.vit import VisionTransformer

    sizes = {"img_size": 16, "in_channels": 3, "dim": WIDTH, "patch_size": 4, "num_heads": 2}
    key, images = jax.random.key(0), made_up(jax.ShapeDtypeStruct((8, 3, 16, 16), BF16))
    shapes = eqx.filter_eval_shape(
        VisionTransformer, **sizes, depths=[1], num_classes=VOCABULARY, key=key
    )

    def loss(model):
        return cross_entropy(jax.vmap(lambda x: model(x, key, True))(images), LABELS[0, :8])

    return eqx.filter_value_and_grad(loss), made_up(shapes)


def haiku_decoder():
    hk = pytest.importorskip("haiku")

    @hk.without_apply_rng
    @hk.transform
    def loss():
        x = hk.Embed(VOCABULARY, WIDTH)(TOKENS)
        attend = hk.MultiHeadAttention(2, 16, w_init=hk.initializers.VarianceScaling())
        x += attend(x, x, x, jnp.tri(LENGTH, dtype=bool)[None, None])
        x += hk.nets.MLP([64, WIDTH], activation=jax.nn.gelu)(hk.LayerNorm(-1, True, True)(x))
        return cross_entropy(hk.Linear(VOCABULARY)(x), LABELS)

    return jax.value_and_grad(loss.apply), made_up(jax.eval_shape(loss.init, jax.random.key(0)))


def keras_decoder():
    """With Keras's own loss."""
    keras = pytest.importorskip("keras")

    layers, settings = keras.layers, {"dtype": "bfloat16"}
    with keras.StatelessScope(initialize_variables=False):
        tokens = keras.Input((LENGTH,), dtype="int32")
        x = layers.Embedding(VOCABULARY, WIDTH, **settings)(tokens)
        x += layers.GroupQueryAttention(16, 4, 2, **settings)(x, x, use_causal_mask=True)
        x = layers.LayerNormalization(**settings)(x)
        model = keras.Model(tokens, layers.Dense(VOCABULARY, **settings)(x))
    criterion = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def loss(weights):
        return criterion(LABELS, model.stateless_call(weights, [], TOKENS)[0])

    shapes = [jax.ShapeDtypeStruct(x.shape, BF16) for x in model.trainable_variables]
    return jax.value_and_grad(loss), made_up(shapes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:treescope")
@pytest.mark.parametrize("build", [penzai_gemma, equimo_vit, haiku_decoder, keras_decoder])
def test_attention_and_the_loss_are_found_and_the_values_stay(build, monkeypatch, tmp_path):
    import equinox as eqx

    monkeypatch.setenv("KERAS_BACKEND", "jax")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    step, weights = build()
    plain = eqx.filter_jit(step, compiler_options=EXACT)
    fast = gm.accelerate(plain)

    entries = gm.explain(fast, weights)
    on_kernels = collections.Counter(x.op for x in entries if x.implementation == "cuda")
    found = on_kernels["dot_product_attention"], on_kernels["linear_cross_entropy"]
    assert found == (2, 1), str(entries)

    (loss, *ours), (expected, *theirs) = (
        [np.asarray(x, np.float64) for x in jax.tree.leaves(fn(weights))] for fn in (fast, plain)
    )
    assert loss == pytest.approx(expected, rel=1e-2)
    # The gradient of a key's bias is zero but for rounding, so its own size is no measure.
    floor = 1e-2 * max(map(np.linalg.norm, theirs))
    for x, y in zip(ours, theirs, strict=True):
        assert np.linalg.norm(x - y) <= 0.05 * max(np.linalg.norm(y), floor)
