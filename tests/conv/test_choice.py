"""What runs a convolution, how it is planned, and what `explain` says of it."""

import dataclasses
import functools

import jax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_gpumem as gm
from jax_gpumem._gemm import config_rules
from jax_gpumem._ops.conv import planner
from tests.conv.forms import CHANNELS_FIRST, OHWI, Form, with_gradients
from tests.conv.test_semantics import data_parallel
from tests.helpers import F32, needs_cuda_tools, spec
from tests.test_sharding import make_mesh

pytestmark = needs_cuda_tools
USUAL = Form((28, 28), (3, 3), (128, 128), 64)
changed = functools.partial(dataclasses.replace, USUAL)


def explained(form, arch="sm_90a", **keywords):
    """The output's entry, then the input gradient's and the weight gradient's."""
    x, w = (spec(*shape, dtype=form.dtype) for shape in form.shapes)
    g = jax.eval_shape(form.through(lax), x, w)
    with gm.options(arch=arch):
        entries = gm.explain(with_gradients(form.through(gm, **keywords)), x, w, g)
    return entries[:1] + sorted(entries[1:], key=lambda entry: entry.reason)


@pytest.fixture
def kernel_wins(monkeypatch):
    monkeypatch.setattr(planner, "why_it_beats_xla", lambda _: "it wins")


OBSTACLES = {
    "the input has 3 channels, and the im2col loader needs": changed(channels=(3, 64)),
    "feature_group_count is 2": changed(groups=(2, 1)),
    "batch_group_count is 4": changed(groups=(1, 4)),
    "axis 1, the padding puts the lower corner at -129": changed(padding=((0, 0), (129, 0))),
    "upper corner at 16, and the 3-D im2col loader takes -16 to 15": Form(
        (4, 4, 4), (1, 1, 1), padding=((0, 16), (0, 0), (0, 0))
    ),
    "the last tap's offset is 256": changed(rhs_dilation=(128, 1)),
    "the stride is 9": changed(strides=(9, 1)),
    "the operands are float32": changed(dtype=F32),
    "it has 0 spatial axes": Form((), (), strides=()),
}


@pytest.mark.usefixtures("kernel_wins")
@pytest.mark.parametrize("cause", OBSTACLES)
def test_a_form_that_the_loader_cannot_take_goes_to_xla_or_raises(cause):
    form = OBSTACLES[cause]
    entry = explained(form)[0]
    assert (entry.op, entry.implementation, entry.config) == ("conv_general_dilated", "xla", None)
    assert cause in entry.reason
    with pytest.raises(gm.UnsupportedError, match=f"{cause}.*implementation=None"):
        jax.eval_shape(form.through(gm, implementation="cuda"), *form.operands())


@pytest.mark.usefixtures("kernel_wins")
def test_each_gradient_has_its_own_choice():
    form = changed(channels=(64, 3))
    entries = explained(form)
    assert [x.implementation for x in entries] == ["cuda", "xla", "cuda"]
    assert "for the input gradient, the output's cotangent has 3 channels" in entries[1].reason
    with pytest.raises(gm.UnsupportedError, match="the output's cotangent has 3 channels"):
        explained(form, implementation="cuda")
    step, (x, w) = with_gradients(form.through(gm, implementation="cuda")), form.shapes
    with gm.options(arch="sm_90a"):
        (used,) = gm.explain(lambda *xs: step(*xs)[2], spec(*x), spec(*w), spec(*x[:-1], 3))
    assert "for the weight gradient" in used.reason


def test_a_dilation_that_only_xla_would_refuse():
    form = changed(rhs_dilation=(2,), padding=((0, 0), (0, 0)))
    with pytest.raises(gm.UnsupportedError, match="not a number for each spatial axis"):
        jax.eval_shape(form.through(gm, implementation="cuda"), *form.operands())


@pytest.mark.parametrize(
    ("changes", "left_to_xla", "reason"),
    [
        ({}, 0, ""),
        ({"strides": (2, 2)}, 1, "a copy"),
        ({"channels": (128, 512)}, 1, "over 384 output channels"),
        ({"channels": (256, 64)}, 2, "so narrow a result"),
        ({"channels": (96, 128)}, 3, ""),
        ({"window": (1, 1)}, 3, "a window under 3 x 3"),
        ({"rhs_dilation": (2, 2)}, 3, "has not been timed"),
    ],
)
def test_none_picks_the_kernel_only_where_it_wins(changes, left_to_xla, reason):
    form = changed(**{"channels": (128, 128)} | changes)
    reasons = [x.reason for x in explained(form) if x.implementation == "xla"]
    assert [reason in x for x in reasons] == [True] * left_to_xla
    assert {x.implementation for x in explained(form, implementation="cuda")} == {"cuda"}


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"implementation": "pallas"}, "no Pallas kernel"),
        ({"arch": "sm_100a"}, "the card is sm_100a, and the convolution kernel needs Hopper"),
        ({"config": gm.GemmConfig(split_k=2)}, "none of mma_sync, k_group_size"),
    ],
)
def test_a_named_implementation_never_falls_back(keywords, cause):
    with pytest.raises(gm.UnsupportedError, match=cause):
        explained(USUAL, **{"implementation": "cuda"} | keywords)


@pytest.mark.parametrize(
    ("form", "copies"),
    [
        (USUAL, [0, 0, 0]),
        (changed(layout=OHWI), [0, 0, 1]),
        (changed(layout=CHANNELS_FIRST), [3, 3, 3]),
        (changed(strides=(2, 2)), [0, 1, 0]),
        (changed(channels=(24, 64)), [0, 0, 1]),
    ],
)
def test_explain_names_every_copy(form, copies):
    entries = explained(form, implementation="cuda")
    assert [x.reason.count(" is copied to ") for x in entries] == copies


@pytest.mark.usefixtures("kernel_wins")
def test_on_a_mesh_none_takes_the_kernel_with_or_without_shard_map():
    mesh, convolve = make_mesh(AxisType.Auto), USUAL.through(gm)
    x, w = (spec(*shape) for shape in USUAL.shapes)
    x = x.update(sharding=NamedSharding(mesh, P("x")))
    with gm.options(arch="sm_90a"):
        (whole,) = gm.explain(convolve, x, w)
        blocks = gm.explain(with_gradients(data_parallel(convolve, mesh)), x, w, x)
    assert [x.implementation for x in (whole, *blocks)] == ["cuda"] * 4


def test_vmap_over_images_is_one_launch():
    x, w = USUAL.shapes
    mapped = jax.vmap(USUAL.through(gm, implementation="cuda"), (0, None))
    with gm.options(arch="sm_90a"):
        (entry,) = gm.explain(mapped, spec(3, *x), spec(*w))
    assert entry.signature.startswith("bfloat16[192,28,28,128]")


def test_every_candidate_is_valid():
    for config in planner.CANDIDATES:
        config_rules.check(config)
    assert len(set(planner.CANDIDATES)) == len(planner.CANDIDATES)


@pytest.mark.parametrize("channels", [64, 192, 320])
def test_a_large_convolution_s_tiles_waste_no_columns(channels):
    entries = explained(Form((60, 50), (3, 3), (channels, channels), 48), implementation="cuda")
    assert [channels % x.config.tile_n for x in entries] == [0, 0, 0]
    assert ["K is split" in x.reason for x in entries] == [False, False, True]
