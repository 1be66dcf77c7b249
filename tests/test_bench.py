"""The benchmark's checks and reports. How fast anything runs is not tested."""

import dataclasses
import functools
import gc
import json
import sys
import time
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem import _timing
from jax_gpumem._cases import benchmark
from jax_gpumem._ops.dense.cases.benchmark import Product
from jax_gpumem._ops.ragged.cases import benchmark as ragged
from jax_gpumem._ops.ragged.cases import experts
from jax_gpumem.bench import _contenders, _examples, _measure
from jax_gpumem.bench.__main__ import main
from jax_gpumem.bench._families import FAMILIES, parse
from tests.helpers import BF16, ON_CUDA, on_cpu

pytestmark = pytest.mark.slow

BRIEF = _timing.Pace(warm_up_seconds=0.01, window_seconds=0.002)
SMALL = Product(32, 48, 64)
MOVEMENTS = [
    "copy 1 MiB",
    "transpose int8 (4, 40, 24) (2, 0, 1)",
    "gather sorted 50 of 70x24",
    "segment_sum 500x24 into 7",
    "scatter_add int32 equal 50x24 into 8",
]
LAYERS = [
    "fused bias_gelu 32x48x64",
    "fused relu2 32x48x64",
    "fused bias_silu_residual 32x48x64",
    "gated 32x48x64",
    "mlp gelu 32x48x64",
    "mlp swiglu 32x48x64",
]
GROUPED = ["ragged fwd+bwd G3 43x48x64", "experts G4 top2 21x24x32"]


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(_measure, "Pace", lambda *_: BRIEF)
    monkeypatch.setattr(benchmark, "_MAX_SETS", 2)


@pytest.fixture
def drawn_by_numpy(monkeypatch):
    """JAX's generator would take longer to compile than all that is tested."""

    def normal(key, shape, dtype):
        return jnp.asarray(random.standard_normal(shape).astype(dtype))

    random = np.random.default_rng(0)
    for module in (ragged, experts):
        monkeypatch.setattr(module, "normal", normal)


def measured(case, implementation, peers):
    programs = _measure.Programs(case, implementation)
    return _measure.measure("f", programs, peers, rounds=1, window_seconds=0.1)


def in_float32(case):
    inputs = on_cpu(case.draw_inputs, jax.random.key(0))
    return [x.astype(np.float32) if x.dtype == BF16 else x for x in inputs]


def assert_close(actual, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-4), actual, expected)


def test_table_json_and_chart(implementation, tmp_path, capsys):
    cases = ["--case", "32x48x64", "--case", "TT float32 2x16x8x24"]
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.png")]
    main([*cases, *files, "--implementation", implementation, "--peers", "xla", "--rounds", "3"])

    report = json.loads((tmp_path / "out.json").read_text())
    first, second = report["rows"]
    assert (first["case"], second["case"]) == ("NN 32x48x64", "TT float32 2x16x8x24")
    assert first["ratio"] == pytest.approx(
        sum(first["windows"]["xla"]) / sum(first["windows"]["ours"])
    )
    assert len(first["windows"]["ours"]) == 3
    assert report["mean_ratio"]["custom"] == pytest.approx(
        (first["ratio"] * second["ratio"]) ** 0.5
    )
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert f"{first['ratio']:.3f}" in capsys.readouterr().out


def test_random_shapes_run_the_default_and_are_drawn(monkeypatch, tmp_path, capsys):
    drawn = FAMILIES["random"]
    sizes = sorted(size for case in drawn for size in (case.m, case.n, case.k))
    assert (len(drawn), {case.order for case in drawn}) == (100, {"NN", "NT", "TN", "TT"})
    assert (sizes[0], 64 < sizes[150] < 256, 12000 < sizes[-1] <= 16384) == (1, True, True)

    monkeypatch.setitem(FAMILIES, "random", sorted(drawn, key=lambda case: case.flops)[5:7])
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.svg")]
    main(["random", *files, "--peers", "xla", "--rounds", "1"])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [(row["implementation"], row["chosen"]) for row in rows] == [("auto", "xla")] * 2
    summary = f"{sum(not row['keeps_up_with_xla'] for row in rows)} of 2 are slower than XLA"
    assert summary in capsys.readouterr().out
    assert summary in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("xla", "ours", "keeps_up"),
    [(3, 4.9, True), (3, 5.1, False), (100, 104, True), (100, 106, False)],
)
def test_the_default_may_trail_xla_by_5_percent_or_2_microseconds(xla, ours, keeps_up):
    row = _measure.Row("f", SMALL, {"ours": [ours * 1e-6], "xla": [xla * 1e-6]}, {})
    assert row.keeps_up_with_xla == keeps_up


def test_ratio_is_against_the_fastest_peer():
    windows = {"ours": [1.0, 3.0], "unfused": [2.5, 2.5], "xla": [5.0, 5.0], "torch": [3.0, 3.0]}
    row = _measure.Row("f", SMALL, windows, {})
    assert (row.fastest_peer, row.ratio, row.unfused_ratio) == ("torch", 1.5, 1.25)


@pytest.mark.parametrize("error", [4.0, jnp.nan])
def test_one_wrong_element_stops_the_run(monkeypatch, error):
    monkeypatch.setattr(Product, "ours", lambda self, _, a, b: (a @ b).at[31, 47].add(error))
    with pytest.raises(SystemExit, match="Wrong result in NN 32x48x64: an element is off"):
        main(["--case", str(SMALL), "--peers", "xla"])


@pytest.mark.parametrize("name", MOVEMENTS)
@pytest.mark.parametrize("implementation", ["xla", ON_CUDA])
def test_movements_are_checked_too(implementation, monkeypatch, name):
    case = parse(name)
    assert str(case) == name
    row = measured(case, implementation, _contenders.installed_peers())
    assert {"ours", "xla"} <= set(row.windows)
    assert row.excluded == {}
    monkeypatch.setattr(type(case), "ours", lambda self, _, *inputs: self.xla(*inputs)[::-1])
    with pytest.raises(_measure.WrongResult):
        measured(case, implementation, ["xla"])


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("implementation", ["xla", ON_CUDA])
def test_layers_agree_with_their_peers(implementation, name):
    case = parse(name)
    row = measured(case, implementation, _contenders.installed_peers())
    assert (str(case), row.excluded) == (name, {})
    assert {"ours", "xla"} <= set(row.windows)


@pytest.mark.parametrize(
    ("name", "read", "written"),
    [
        ("TN float32 2x3x5x7", 4 * 2 * (21 + 35), 4 * 2 * 15),
        ("fused bias_silu_residual 3x5x7", 2 * (21 + 35 + 5 + 15), 2 * 15),
        ("mlp swiglu 3x5x7", 2 * (2 * 21 + 3 * 35), 2 * (2 * 21 + 3 * 35)),
        ("quantize 1x4 of 3x8", 2 * 24, 24 + 4 * 6),
        ("gather int8 3 of 70x5", 15, 15),
    ],
)
def test_a_row_counts_the_bytes_that_it_reads_and_writes(name, read, written):
    case = parse(name)
    assert (case.input_bytes, case.result_bytes) == (read, written)


def test_one_wrong_element_of_the_last_gradient_is_found(monkeypatch):
    def wrong(self, _, *inputs):
        *others, last = self.xla(*inputs)
        return *others, last.at[47, 63].add(1)

    case = parse("mlp swiglu 32x48x64")
    monkeypatch.setattr(type(case), "ours", wrong)
    with pytest.raises(_measure.WrongResult):
        measured(case, "xla", ["xla"])


def test_tokamax_gets_the_gate_s_weights_in_one_array(monkeypatch):
    def gated(x, weights, *, activation):
        return activation(x @ weights[:, 0]) * (x @ weights[:, 1])

    monkeypatch.setitem(sys.modules, "tokamax", types.SimpleNamespace(gated_linear_unit=gated))
    row = measured(parse("gated 32x48x64"), "xla", ["xla", "tokamax"])
    assert set(row.windows) == {"ours", "xla", "tokamax"}


@pytest.mark.usefixtures("drawn_by_numpy")
def test_a_ragged_row_has_its_peers_and_outlives_one_that_fails_when_timed(monkeypatch):
    def exhausted(times):
        raise MemoryError("no room")

    def failing(case, inputs):
        working = _contenders.peer("tokamax", case, inputs)
        return dataclasses.replace(working, run=exhausted)

    tokamax = types.SimpleNamespace(ragged_dot=jax.lax.ragged_dot)
    monkeypatch.setitem(sys.modules, "tokamax", tokamax)
    monkeypatch.setitem(_contenders._PEERS, "torch", ("torch", failing))
    row = measured(parse("ragged G12 20x48x64"), "xla", ["xla", "torch", "tokamax"])
    assert set(row.windows) == {"ours", "xla", "tokamax"}
    assert row.excluded == {"torch": "MemoryError: no room"}


@pytest.mark.usefixtures("drawn_by_numpy")
@pytest.mark.parametrize("name", GROUPED)
def test_xla_in_slices_agrees_with_the_reference(monkeypatch, name):
    """XLA's error sets the tolerance, so the check itself would miss a mistake in either."""
    case = parse(name)
    monkeypatch.setattr(experts, "_MAX_MASKED_BYTES", 5000)
    inputs = in_float32(case)
    assert "scan" in str(jax.make_jaxpr(case.xla)(*inputs))
    assert_close(*on_cpu(lambda *x: (case.xla(*x), case.reference(*x)), *inputs))


@pytest.mark.usefixtures("drawn_by_numpy")
@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32", "int8"])
def test_torch_s_results_are_copied_whatever_their_strides(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(6).reshape(2, 3).to(getattr(torch, dtype))
    transposed, scalar = map(_contenders._as_array, (tensor.T, tensor[1, 2]))
    tensor.zero_()
    assert (transposed.dtype, scalar.dtype) == (dtype, dtype)
    assert (transposed.tolist(), scalar.tolist()) == ([[0, 3], [1, 4], [2, 5]], 5)


@pytest.mark.slow
def test_no_garbage_is_collected_while_a_graph_is_captured(monkeypatch):
    pytest.importorskip("torch")
    graphs, was_enabled = _examples.example("pytorch.graphs"), []
    monkeypatch.setattr(graphs, "torch", mock.MagicMock())
    monkeypatch.setattr(graphs, "_stream", mock.Mock())
    graphs.Graph(lambda: was_enabled.append(gc.isenabled()))
    assert [*was_enabled, gc.isenabled()] == [True, False, True]


@pytest.mark.gpu
def test_cudnn_and_torch_take_part_in_one_row_of_attention_after_another():
    pytest.importorskip("torch")
    for name in "attention fwd+bwd 16x1024 4/4 64 causal", "attention fwd+bwd 128x196 4/4 64":
        row = measured(parse(name), "xla", ["cudnn", "torch"])
        assert (row.windows.keys() >= {"cudnn", "torch"}, row.excluded) == (True, {})


def test_torch_gets_each_group_s_end_and_makes_three_products(monkeypatch):
    def grouped_mm(a, b, *, offs):
        if b.ndim == 3:
            return np.concatenate(list(map(np.matmul, np.split(a, offs), b)))
        return np.stack(list(map(np.matmul, np.split(a, offs, 1), np.split(b, offs)))[:-1])

    case = parse(GROUPED[0])
    inputs = in_float32(case)
    expected = on_cpu(case.reference, *inputs)
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(_grouped_mm=grouped_mm))
    assert_close(case.torch(*inputs), expected)


def test_a_ragged_row_can_ask_for_the_kernel_of_older_cards():
    case = parse("ragged mma.sync fwd+bwd G3 43x48x64")
    assert str(case) == "ragged mma.sync fwd+bwd G3 43x48x64"
    with gm.options(arch="sm_90a"):
        entries = gm.explain(lambda *inputs: case.ours("cuda", *inputs), *case.input_types)
    assert [entry.config.mma_sync for entry in entries] == [True] * 3


def test_ragged_sizes_are_uneven_and_empty_groups_move_no_bytes():
    *_, decoding, training = FAMILIES["ragged"]
    for case in FAMILIES["ragged"]:
        assert (case.sizes.sum(), len(case.sizes)) == (case.m, case.groups)
        assert case.sizes.max() > 2 * case.sizes.min() >= 0
    assert not (training.sizes % 8).any()
    used = int((decoding.sizes > 0).sum())
    assert used < 128
    assert decoding.bytes_moved == 2 * (512 * 2048 + used * 2048 * 1536 + 512 * 1536)


@pytest.mark.usefixtures("drawn_by_numpy")
@pytest.mark.parametrize("implementation", ["xla", ON_CUDA])
def test_experts_are_set_against_xla_and_against_our_unfused_ops(implementation, tmp_path, capsys):
    file = tmp_path / "out.json"
    main(["--case", GROUPED[1], "--implementation", implementation, "--json", str(file)])
    (row,) = json.loads(file.read_text())["rows"]
    ours, unfused, xla = (row["seconds"][name] for name in ("ours", "unfused", "xla"))
    assert (row["ratio"], row["unfused_ratio"]) == pytest.approx((xla / ours, unfused / ours))
    assert f"{row['unfused_ratio']:.3f}" in capsys.readouterr().out


@pytest.mark.usefixtures("drawn_by_numpy")
def test_no_token_is_near_a_tie_between_experts(monkeypatch):
    monkeypatch.setattr(experts, "_LEAST_LOGIT_GAP", 0.1)
    x, router, *_ = in_float32(parse("experts G4 top2 100x8x32"))
    logits = np.sort(x @ router)
    assert (logits[:, -2] - logits[:, -3]).min() > 0.099


def test_a_wrong_peer_is_left_out_with_the_reason(monkeypatch):
    wrong = types.SimpleNamespace(ragged_dot=lambda a, b, sizes: -a @ b[0])
    monkeypatch.setitem(sys.modules, "tokamax", wrong)
    row = measured(SMALL, "xla", ["xla", "tokamax"])
    assert set(row.windows) == {"ours", "xla"}
    assert "WrongResult" in row.excluded["tokamax"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["1024x1024x512", "ragged G4 1024x1024x512"])
def test_every_installed_peer_runs(name):
    peers = _contenders.installed_peers()
    row = measured(parse(name), "cuda", peers)
    assert (set(row.windows), row.excluded) == ({"ours", *peers} - {"cudnn", "xla-tuned"}, {})


def test_contenders_take_turns_in_changing_order():
    turns = []

    def run(name, repetitions):
        turns.append(name)
        time.sleep(repetitions * 1e-4)

    _timing.time_in_turns({name: functools.partial(run, name) for name in "abc"}, 8, BRIEF)
    rounds = {"".join(turns[-24:][i : i + 3]) for i in range(0, 24, 3)}
    assert len(rounds) > 2
    assert {"".join(sorted(order)) for order in rounds} == {"abc"}


def test_case_names_parse():
    for case in (case for family in FAMILIES.values() for case in family):
        assert parse(str(case)) == case
    assert parse(" nt  Float16 8\N{MULTIPLICATION SIGN}16X24 ") == Product(
        8, 16, 24, "NT", "float16"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["huge"], "no family 'huge'; choose from large, awkward, decode"),
        (["--case", "64x0x64"], "'64x0x64' is not of the form"),
        (["--case", "transpose (4, 4) (1, 1)"], "each of its shape's axes once"),
        (["--case", "fused tanh 8x8x8"], "'fused bias_gelu|relu2|bias_silu_residual MxNxK'"),
        (["--case", "experts G2 top3 8x8x8"], "to more experts than there are"),
        (["--rounds", "0"], "--rounds must be at least 1"),
        (["--steps", "0"], "--steps must be at least 1"),
        (["--window", "nan"], "--window must be above 0"),
        (["--json", "absent/out.json"], "folder that exists"),
        (["--chart", "out.gif"], "--chart must end in"),
    ],
)
def test_mistakes_are_reported_before_anything_runs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        main(arguments)
    assert message in capsys.readouterr().err
