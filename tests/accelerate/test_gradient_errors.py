"""Under `accelerate`, a model's gradients are as near to float32's as the plain model's are."""

import functools

import jax
import pytest

import jax_gpumem as gm
from jax_gpumem.bench._examples import example
from tools.measure_gradients import MODELS, Comparison, Model, exact_gradient, steps

experts, gpt2, llama, vit = map(example, ("experts", "gpt2", "llama", "vit"))

# Shallow models of full width, with the ops that must run on our kernels.
SHALLOW = {
    "gpt2": (
        steps.language_modelling(gpt2.Gpt2(layers=2), 8, 512),
        {"dot_product_attention", "fused_matmul", "linear_cross_entropy", "row_fusion"},
    ),
    "vit": (
        steps.classification(vit.Vit(layers=2), 32, 224),
        {"dot_product_attention", "fused_matmul", "row_fusion"},
    ),
    "llama": (
        steps.language_modelling(llama.ScannedDecoder(vocabulary=32000, layers=2), 4, 512),
        {"dot_product_attention", "gated_matmul", "linear_cross_entropy", "rotary_projection"},
    ),
    "experts": (
        steps.language_modelling(experts.MixtureOfExperts(layers=1, experts=8), 4, 512),
        {"gated_ragged_dot", "fused_ragged_dot", "ragged_dot_general"},
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", SHALLOW)
def test_gradients_are_as_near_to_float32_as_the_plain_ones(name):
    workload, ops = SHALLOW[name]
    comparison = Comparison(Model(workload))
    entries = gm.explain(gm.accelerate(workload.step), *workload.argument_types())
    assert ops <= {x.op for x in entries if x.implementation == "cuda"}
    for errors in comparison.errors(after_steps=(0, 30), batches=16):
        # Each program's roundings are a sample, and one weight's are a small one.
        assert errors.ratio <= 1.05, errors
        assert max(errors.ratios.values()) <= 1.2, errors


@pytest.mark.sweep
@pytest.mark.parametrize("name", MODELS)
def test_the_reference_rounds_nothing_to_16_bits(name):
    workload = steps.SMALL[name]
    reference = functools.partial(exact_gradient, Model(workload))
    text = jax.jit(reference).lower(*workload.argument_types()).as_text()
    results = [x.rpartition("->")[2] for x in text.splitlines() if " = " in x]
    assert not [x for x in results if "bf16" in x]
    products = [x for x in text.splitlines() if "dot_general" in x or "convolution" in x]
    assert products
    assert all("HIGHEST" in x for x in products)
