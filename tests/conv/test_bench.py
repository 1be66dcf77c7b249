"""The benchmark's convolutions."""

import functools
import json

import pytest

from jax_gpumem.bench.__main__ import main
from jax_gpumem.bench._families import parse
from tests.helpers import F32, assert_same, integers, on_cpu


@pytest.mark.parametrize("name", ["conv 2x9 3->4 k4 s3", "conv 2x5x6 3->4 k3 s2"])
def test_a_case_agrees_with_its_reference_and_its_sizes(name):
    case = parse(name)
    x, w = integers((2, *case.image, 3), F32), integers(case.filter_shape, F32, 1)
    expected = on_cpu(case.reference, x, w, None)
    for contender in (case.xla, functools.partial(case.ours, "xla")):
        assert_same(on_cpu(contender, x, w, None), expected)
    assert str(case) == name
    assert case.flops == 2 * expected.size * w[..., 0].size
    assert case.bytes_moved == 2 * (x.size + w.size + expected.size)


@pytest.mark.gpu
def test_a_row_keeps_all_its_peers(tmp_path):
    file = tmp_path / "out.json"
    case = "conv 64x28x28 64->128 k3 s2"
    main(["--case", case, "--implementation", "cuda", "--window", "0.01", "--json", str(file)])
    (row,) = json.loads(file.read_text())["rows"]
    assert row["seconds"].keys() >= {"ours", "xla"}
    assert not row["excluded"]
