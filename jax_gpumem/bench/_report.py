"""The results as a table and as JSON."""

import statistics
from collections.abc import Sequence
from typing import Any

import jax
from rich import box
from rich.console import Console
from rich.table import Table

import jax_gpumem as gm
from jax_gpumem.bench._families import RANDOM
from jax_gpumem.bench._measure import ALLOWED_SECONDS, ALLOWED_SHARE, OURS, UNFUSED, Row
from jax_gpumem.bench._models import MODELS, ModelRow


def family_means(rows: Sequence[Row]) -> dict[str, float]:
    return {
        family: statistics.geometric_mean(row.ratio for row in rows if row.family == family)
        for family in dict.fromkeys(row.family for row in rows)
    }


def shortfall(keeps_up: Sequence[bool]) -> str:
    return (
        f"{keeps_up.count(False)} of {len(keeps_up)} are slower than XLA by"
        f" more than both {ALLOWED_SHARE:.0%} and {ALLOWED_SECONDS * 1e6:.0f} us"
    )


def print_tables(rows: Sequence[Row], console: Console) -> None:
    for family, mean in family_means(rows).items():
        members = [row for row in rows if row.family == family]
        names = list(dict.fromkeys(name for row in members for name in row.windows))
        table = Table(
            title=f"{family} on {device_name()}: microseconds per op",
            caption=f"ratio = fastest peer / ours; geometric mean {mean:.3f},"
            f" worst {min(row.ratio for row in members):.3f}",
            box=box.SIMPLE_HEAD,
            collapse_padding=True,
        )
        table.add_column("case", no_wrap=True)
        fusion = [f"{UNFUSED} / {OURS}"] if UNFUSED in names else []
        for heading in (*names, "ratio", *fusion, "our rate"):
            table.add_column(heading, justify="right", no_wrap=True)
        for row in members:
            times = (f"{row.seconds(n) * 1e6:.1f}" if n in row.windows else "" for n in names)
            ratios = (row.ratio, row.unfused_ratio) if fusion else (row.ratio,)
            figures = ("" if ratio is None else f"{ratio:.3f}" for ratio in ratios)
            table.add_row(str(row.case), *times, *figures, _rate(row))
        console.print(table)
        if family == RANDOM:
            console.print(shortfall([row.keeps_up_with_xla for row in members]))
        for row in members:
            for name, reason in row.excluded.items():
                console.print(f"{name} is left out of {row.case}: {reason}", markup=False)


def print_models(models: Sequence[ModelRow], console: Console) -> None:
    table = Table(
        title=f"{MODELS} on {device_name()}: each pair is plain, then accelerated",
        box=box.SIMPLE_HEAD,
    )
    table.add_column("model", no_wrap=True)
    for heading in "ms per step", "ratio", "peak MB", "compile, s", "first loss", "last", "gap":
        table.add_column(heading, justify="right", no_wrap=True)
    for row in models:
        pair = "xla", OURS
        table.add_row(
            row.name,
            " ".join(f"{row.seconds(x) * 1e3:.2f}" for x in pair),
            f"{row.ratio:.3f}",
            " ".join(f"{row.peak_bytes[x] / 1e6:.0f}" for x in pair),
            " ".join(f"{row.compile_seconds[x]:.1f}" for x in pair),
            *(" ".join(f"{row.losses[x][step]:.4f}" for x in pair) for step in (0, -1)),
            f"{row.loss_gap:.2%}",
        )
    console.print(table)


def as_json(rows: Sequence[Row], models: Sequence[ModelRow]) -> dict[str, Any]:
    return {
        "device": device_name(),
        "jax": jax.__version__,
        "jax_gpumem": gm.__version__,
        "mean_ratio": family_means(rows),
        "rows": [
            {
                "family": row.family,
                "case": str(row.case),
                "implementation": row.asked or "auto",
                "chosen": row.chosen,
                "ratio": row.ratio,
                "unfused_ratio": row.unfused_ratio,
                "keeps_up_with_xla": row.keeps_up_with_xla,
                "fastest_peer": row.fastest_peer,
                "seconds": {name: row.seconds(name) for name in row.windows},
                "windows": row.windows,
                "excluded": row.excluded,
            }
            for row in rows
        ],
        MODELS: [vars(row) | {"ratio": row.ratio, "loss_gap": row.loss_gap} for row in models],
    }


def device_name() -> str:
    return jax.devices()[0].device_kind


def _rate(row: Row) -> str:
    if row.case.compute_bound:
        rate = row.case.flops / row.seconds(OURS) / 1e12
        return f"{rate:.{3 if rate < 999 else 4}g} TFLOP/s"
    return f"{row.case.bytes_moved / row.seconds(OURS) / 1e12:.3g} TB/s"
