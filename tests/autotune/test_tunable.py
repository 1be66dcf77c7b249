"""`gm.tunable` and `gm.measure`, on a clock that the test sets. JAX's ops stand in for kernels."""

import json
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_gpumem as gm
from jax_gpumem import _timing, _version
from jax_gpumem._autotune import measure
from jax_gpumem._autotune.agreement import disagreement
from jax_gpumem._card import HOPPER, Card
from jax_gpumem._core.poison import poisoned_results
from tests.helpers import BF16, F32, assert_same, spec
from tests.simulator.in_jax import SIMULATED, simulate_launches

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CARD = Card(HOPPER, name="Test Card 9")
X = np.linspace(-1, 1, 256, dtype=np.float32)
# Every later release has to read this file as it is.
WITH_KERNELS = Path(__file__).with_name("version_1_with_kernels.json").read_text()


@pytest.fixture
def timed(monkeypatch):
    """Each later config is faster. Returns the number of configs in each timing so far."""
    counts = []

    def time_in_turns(runs, rounds, pace):
        counts.append(len(runs))
        for run in runs.values():
            run(1)
        return {name: [2e-6 * (9 - place)] for place, name in enumerate(runs)}

    monkeypatch.setattr(_timing, "time_in_turns", time_in_turns)
    monkeypatch.setattr(measure, "MAX_INPUT_SETS", 2)
    return counts


@pytest.fixture
def path(timed, folder, monkeypatch):
    monkeypatch.setattr(Card, "present", lambda: CARD)
    # Clearing them for real would slow every later test.
    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    return folder / "Test_Card_9.json"


def doubling(configs, **keywords):
    """Its result is exact only with no `error`."""

    @gm.tunable(configs, name="double", **keywords)
    def double(x, axis=0, *, error=0.0, **others):
        if error == "no build":
            raise gm.CompileError("it does not compile\nat all")
        return {"doubled": 2 * x * (1 + error), "size": jnp.int32(x.shape[axis])}

    return double


def test_the_winner_is_stored_for_such_arguments_and_those_configs(path):
    configs = {"threads": [32, 64], "tile": [(1, 2), (2, 1)]}
    double, first = doubling(configs), {"threads": 32, "tile": (1, 2)}
    assert double.config_for(X) == first
    timings = double.tune(X)
    assert [x.microseconds for x in timings] == pytest.approx([6, 7, 8, 9])
    assert str(timings).splitlines()[0] == "      6.0 us  threads=64, tile=(2, 1)"

    anew = doubling(configs)
    assert anew.config_for(spec(256, dtype=F32)) == timings[0].config != first
    assert anew.config_for(X[:8]) == anew.config_for(X, axis=-1) == first
    assert doubling(configs | {"threads": [32, 64, 96]}).config_for(X) == first
    with gm.options(arch="sm_80"):
        assert anew.config_for(X) == first


def test_a_call_runs_the_winner_unless_it_names_a_constant(path):
    nudged = doubling({"error": [0.0, 2.0**-20]})
    nudged.tune(X)
    assert_same(jax.jit(nudged)(X)["doubled"], 2 * X * np.float32(1 + 2.0**-20))
    assert_same(nudged(X, error=1.0)["doubled"], 4 * X)


def test_a_faulty_config_is_reported_and_cannot_win(path):
    double = doubling({"error": ["no build", 0.0, 1e-6, 0.5]})
    with pytest.warns(UserWarning, match="autotune rejected error=") as caught:
        timings = double.tune(X)
    assert len(caught) == 2
    assert str(timings).splitlines() == [
        "      8.0 us  error=1e-06",
        "      9.0 us  error=0.0",
        "     dropped  error=no build: CompileError: it does not compile",
        "     dropped  error=0.5: against error=0.0, 256 of the 256 elements of result 0 differ",
    ]


def test_a_reference_and_a_tolerance_decide_what_is_right(path):
    warnings.filterwarnings("ignore", "autotune rejected")

    def reference(x):
        return {"doubled": x + x, "size": jnp.int32(256)}

    errors = {"error": [0.5, 0.0, 0.01]}
    assert doubling(errors, reference=reference).tune(X)[0].config == {"error": 0.0}
    lenient = doubling(errors, reference=reference, tolerance=0.02)
    assert lenient.tune(X)[0].config == {"error": 0.01}
    before = path.read_text()
    with pytest.raises(gm.UnsupportedError, match=r"no config works; with error=0\.5: against the"):
        doubling({"error": [0.5]}, reference=reference).tune(X)
    assert path.read_text() == before


@pytest.mark.parametrize(
    ("actual", "expected", "dtype", "wrong"),
    [
        ([1, np.nan, np.inf, 1e-6], [1, np.nan, np.inf, 0], F32, 0),
        ([np.nan, 1, -np.inf], [1, np.nan, np.inf], F32, 3),
        ([1.0078125, 2.25], [1, 2], BF16, 1),
        ([-1e30, 1, 2, 3.1], [-1e30, 1, 2, 3], F32, 1),
        ([0, 1e-30], [0, 0], F32, 1),
        ([2**30 + 1], [2**30], np.int32, 1),
    ],
)
def test_only_rounding_counts_as_agreement(actual, expected, dtype, wrong):
    found = disagreement(np.array(actual, dtype), np.array(expected, dtype), None)
    assert found == (f"{wrong} of the {len(actual)} elements of result 0 differ" if wrong else None)
    assert "and not float32[1]" in disagreement(X, X[:1], None)


def test_autotune_finds_each_call_once(path, timed, capsys, monkeypatch):
    double = doubling({"threads": [32, 64]})

    @jax.jit
    def model(x, indices):
        return double(x), double(x + 1), jax.vmap(double)(x.reshape(2, -1)), double(indices)

    arguments = spec(256, dtype=F32), spec(8, dtype=np.int32)
    jax.eval_shape(model, *arguments)
    for _ in range(2):
        gm.autotune(model, *arguments)
        assert timed == [2, 2]
    assert double.config_for(X) == double.config_for(X[:128]) == {"threads": 64}
    progress = capsys.readouterr().err
    assert "autotune 1/3: autotune measured 8.0 us, with threads=64" in progress
    assert "3/3: it is not tuned: an argument is int32[8], and random values could be" in progress
    monkeypatch.setattr(_version, "__version__", "99.0")
    gm.autotune(double, X)
    assert timed == [2, 2, 2]


def test_the_stored_form_opens_and_shares_its_file_with_products(path):
    double = doubling({"threads": [32, 64], "dtype": [BF16]})
    path.write_text(WITH_KERNELS)
    assert double.config_for(X, axis=0) == {"threads": 64, "dtype": BF16}

    products = Path(__file__).with_name("version_1.json").read_text()
    path.write_text(products)
    double.tune(X, axis=0)
    document = json.loads(path.read_text())
    assert document.pop("kernels").keys() == json.loads(WITH_KERNELS)["kernels"].keys()
    assert document == json.loads(products)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ('"kernels": {', '"kernels": 1, "rest": {', '"kernels" is not an object'),
        ('"dtype=bfloat16, threads=64"', "64", r'at "double.*"config" must be text'),
        ("1.5", "null", '"microseconds" must be a positive number'),
    ],
)
def test_a_damaged_record_is_named(path, old, new, fault):
    path.write_text(WITH_KERNELS.replace(old, new))
    double = doubling({"threads": [32, 64], "dtype": [BF16]})
    with pytest.warns(UserWarning, match=fault):
        assert double.config_for(X, axis=0)["threads"] == 32


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda: gm.tunable({"a": 1}), TypeError, "configs must give at least one config"),
        (lambda: gm.tunable({"a": []}), TypeError, "configs must give at least one config"),
        (lambda: gm.tunable(abs), TypeError, "configs must give at least one config"),
        (lambda: gm.tunable([{"a": 1}, {"b": 1}]), ValueError, "the same keywords"),
        (lambda: gm.tunable({"a": [1]})(lambda x: x), TypeError, "unexpected keyword argument 'a'"),
        (lambda: doubling({"a": [1, 1]}), ValueError, "two configs that are spelt alike"),
        (lambda: doubling({"a": [1]}, tolerance=-1), ValueError, "tolerance must be"),
        (lambda: doubling({"a": [1]}, reference=X), TypeError, "reference must be a function"),
        (lambda: doubling({"a": [1]}).tune(X, a=1), TypeError, "tune chooses a itself"),
        (lambda: jax.jit(doubling({"a": [1]}).tune)(X), TypeError, "under jax.jit"),
        (lambda: gm.measure(abs, spec(1, dtype=np.int32)), TypeError, "with a real array"),
    ],
)
def test_misuse_names_its_cause(path, misuse, error, message):
    with pytest.raises(error, match=message):
        misuse()


def test_with_no_card_the_first_config_runs_and_nothing_is_tuned(monkeypatch, folder, capsys):
    monkeypatch.setattr(Card, "present", lambda: None)
    double = doubling({"error": [0.0, 1.0]})
    assert_same(double(X)["doubled"], 2 * X)
    with pytest.raises(gm.UnsupportedError, match="the first device is not an NVIDIA GPU"):
        double.tune(X)
    gm.autotune(double, X)
    assert "it is not tuned: the first device" in capsys.readouterr().err
    assert list(folder.iterdir()) == []


def test_measure_gives_the_time_of_one_call_among_those_in_a_dispatch(timed):
    seen = []

    def record(x, scale):
        jax.debug.callback(seen.append, x)
        return x * scale, x[:0]

    assert gm.measure(record, X, scale=2) == pytest.approx(9)
    jax.effects_barrier()
    assert_same(seen, [X, X])
    assert gm.measure(lambda: jnp.ones(4)) == pytest.approx(18)


SCALE = """
__global__ void scale(const float* x, float* y) {
  static_assert(kThreads <= 128, "too many threads");
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < kWritten) y[i] = 2 * x[i];
}"""


@pytest.mark.parametrize("place", [SIMULATED, pytest.param("card", marks=pytest.mark.gpu)])
def test_a_real_kernel_is_tuned_over_its_launch(place, request, monkeypatch):
    if place == "simulated":
        request.getfixturevalue("path")
        simulate_launches(monkeypatch, CARD)

    sizes = (128, 256), (64, 256), (64, 255), (256, 256)

    @gm.tunable([{"threads": threads, "written": written} for threads, written in sizes])
    def scale(x, *, threads, written):
        constants = {"kThreads": threads, "kWritten": written}
        grid = x.size // threads
        return gm.cuda_kernel(SCALE, out_shape=x, grid=grid, block=threads, constants=constants)(x)

    with pytest.warns(UserWarning, match="autotune rejected"):
        best, second, unwritten, unbuilt = scale.tune(X)
    assert 0 < best.microseconds <= second.microseconds
    assert unwritten.fault.endswith("1 of the 256 elements of result 0 differ")
    assert "too many threads" in unbuilt.fault
    assert scale.config_for(X) == best.config
    assert_same(jax.jit(scale)(X), 2 * X)
    # The element that is left out holds the poison, and not what an earlier launch left there.
    with poisoned_results():
        assert np.isnan(jax.jit(lambda x: scale(x, written=255))(X)).nonzero() == ([255],)
