"""The convolution kernel, on the card or simulated. Each element is exact."""

import dataclasses

import hypothesis
import jax
import pytest
from jax import lax

import jax_gpumem as gm
from tests.conv.forms import CHANNELS_FIRST, OHWI, Form, check, forms
from tests.gemm.test_values import config
from tests.helpers import F16, F32, assert_same, into_poison, on_cpu
from tests.simulator.in_jax import only_without_a_gpu

SMALL = config(64, 64, stages=3)
UNEVEN = Form((9, 11), (2, 3), (72, 8), 3, (2, 1), ((2, 0), (-1, 3)), rhs_dilation=(3, 2))
on_the_card = pytest.mark.parametrize(
    "place", [pytest.param("on the card", marks=pytest.mark.gpu)], indirect=True
)


def test_every_element_forward_and_backward(place):
    check(UNEVEN, SMALL)


def test_a_weight_gradient_adds_the_parts_of_k(place):
    form = Form((17, 19), (1, 2))
    x, w, g = form.with_cotangent()
    (entry,) = gm.explain(lambda w: jax.vjp(form.through(gm, config=SMALL), x, w)[1](g)[1], w)
    assert "K is split into 2 parts" in entry.reason
    check(form, SMALL, results=[2])


@pytest.mark.slow
def test_a_cluster_shares_both_operands(place):
    check(Form((70,), (2,), (8, 72), dtype=F16), config(64, 64, 2, cluster_n=2), results=[0, 2])


CASES = {
    "3-D, ping-pong, OHWI": (
        Form((3, 4, 5), (2, 1, 2), (8, 16), 3, (1, 2, 1), ((1, 0), (0, 1), (2, 1)), layout=OHWI),
        config(64, 64, ping_pong=True, stages=3),
    ),
    "panels of several taps, NCHW": (
        Form((5, 6), (1, 3), layout=CHANNELS_FIRST),
        config(256, 64, cluster_n=2, stages=2),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_other_schedules_and_layouts(place, case):
    check(*case)


@pytest.mark.slow
def test_a_float32_result_with_unaligned_channels(place):
    form = Form((6, 7), (2, 1), (8, 3))
    x, w = form.operands()
    found = into_poison(form.through(gm, preferred_element_type=F32, config=SMALL), x, w)
    assert_same(found, on_cpu(form.through(lax), x.astype(F32), w.astype(F32)))


@pytest.mark.slow
def test_any_form(place):
    is_simulated = place == "simulated"

    @hypothesis.settings(max_examples=5 if is_simulated else 40)
    @hypothesis.given(forms(ranks=[2], channels=[8]) if is_simulated else forms())
    def run(form):
        check(form, SMALL)

    run()


@on_the_card
@pytest.mark.parametrize(
    ("form", "config"),
    [
        (Form((56, 56), (3, 3), (64, 64), 19), None),
        (Form((30, 27), (3, 3), (136, 320), 33, (2, 2), dtype=F16), None),
        (Form((14, 14), (3, 3), (256, 256), 101), gm.GemmConfig()),
        (Form((28, 28), (3, 3), (128, 128), 47), config(256, 128, 2, cluster_n=2)),
        (Form((28, 28), (3, 3), (64, 320), 47), config(128, 160, 4, ping_pong=True)),
        (Form((5003,), (5,), (80, 200), 7, rhs_dilation=(300,)), config(128, 64, cluster_n=4)),
        (Form((9, 20, 21), (3, 3, 3), (40, 72), 11, (1, 2, 1)), None),
    ],
)
def test_many_tiles(place, form, config):
    check(form, config)


@on_the_card
@pytest.mark.parametrize(
    "form",
    [
        Form((4,), (2,), padding=((32768, 32768),)),
        Form((4, 5), (2, 2), padding=((128, 128), (128, 128))),
        Form((260, 9), (2, 2), strides=(1, 8), padding=((128, 127), (0, 0)), rhs_dilation=(255, 1)),
        Form((2, 3, 4), (2, 1, 2), padding=((16, 16), (0, 0), (16, 15)), rhs_dilation=(1, 1, 31)),
    ],
)
def test_at_the_loader_s_limits(place, form):
    check(form, SMALL, results=[0, 2])


@pytest.mark.slow
@only_without_a_gpu
@pytest.mark.parametrize("place", ["simulated"], indirect=True)
def test_a_planted_bug_is_found(place, edit_header):
    edit_header("im2col_loader.cuh", "laps += step.laps + carry;", "laps += step.laps;")
    with pytest.raises(AssertionError, match="Arrays are not equal"):
        check(dataclasses.replace(UNEVEN, channels=(8, 8), batch=5), SMALL, results=[2])
