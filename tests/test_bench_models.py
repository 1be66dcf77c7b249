"""The benchmark's family of whole models, on small ones."""

import importlib
import json
import sys

import jax
import jax.numpy as jnp
import pytest

import jax_gpumem as gm
from jax_gpumem import _timing
from jax_gpumem.bench import _charts, _models
from jax_gpumem.bench.__main__ import main


@pytest.fixture
def tiny(monkeypatch):
    """Has the family run one model, a linear regression."""
    assert "gpt2" in _models.workloads()
    steps = importlib.import_module(f"{_models._PACKAGE}.steps")

    def step(weights, x):
        loss, gradient = jax.value_and_grad(lambda w: jnp.square(x @ w - x).mean())(weights)
        return weights - 0.1 * gradient, loss

    workload = steps.Workload(lambda _: jnp.zeros((8, 8)), lambda _: jnp.eye(16, 8), step)
    monkeypatch.setattr(steps, "FULL_SIZE", {"tiny": workload})
    monkeypatch.setattr(_models, "Pace", lambda *_: _timing.Pace(0.01, 0.002))
    # The other tests would have to compile their helpers again.
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


@pytest.mark.usefixtures("tiny")
def test_table_json_and_chart(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--chart", str(tmp_path / "out.svg")]
    main(["models", *files, "--rounds", "3"])

    (row,) = json.loads((tmp_path / "out.json").read_text())["models"]
    assert row["ratio"] == pytest.approx(sum(row["windows"]["xla"]) / sum(row["windows"]["ours"]))
    expected = [(1 - 0.2 / 128) ** (2 * step) / 16 for step in range(100)]
    assert row["losses"]["ours"] == pytest.approx(expected, rel=1e-2)
    assert row["peak_bytes"]["ours"] >= 4 * (8 * 8 + 16 * 8)
    assert f"{row['ratio']:.3f}" in capsys.readouterr().out
    assert f"tiny  {row['ratio']:#.3g}" in (tmp_path / "out.svg").read_text()


@pytest.mark.usefixtures("tiny")
@pytest.mark.parametrize("factor", [0.9, jnp.nan])
def test_losses_that_part_stop_the_run(monkeypatch, factor):
    monkeypatch.setattr(gm, "accelerate", lambda step: lambda w, x: step(w * factor, x))
    with pytest.raises(SystemExit, match="Wrong result in tiny: a loss is off by"):
        main(["--model", "tiny"])


def test_an_unknown_model_is_reported_before_anything_runs(capsys):
    with pytest.raises(SystemExit):
        main(["--model", "llama"])
    assert "no model 'llama'; choose from gpt2, llama block" in capsys.readouterr().err


def test_a_missing_library_is_named_with_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "optax", None)
    monkeypatch.delitem(sys.modules, f"{_models._PACKAGE}.steps", raising=False)
    with pytest.raises(SystemExit, match=r"needs optax: install jax_gpumem with its \[bench\]"):
        main(["models"])


def test_many_rows_are_drawn_by_family(tmp_path):
    rows = [{"family": "few", "ratio": ratio} for ratio in (1, 4)]
    rows += [{"family": "many", "ratio": 1.25}] * 30
    _charts.write_chart({"device": "a card", "rows": rows, "models": []}, tmp_path / "out.svg")
    drawn = (tmp_path / "out.svg").read_text()
    assert "few  2.00" in drawn
    assert "many  1.25" in drawn
