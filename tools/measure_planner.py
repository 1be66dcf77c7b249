"""Times the planner's choice beside autotune's shortlist, on seeded random shapes. Needs a GPU.

The JSON holds every time, for fitting the constants of jax_gpumem/_gemm/cost.py. Judge a fit on
another seed. `--layers` draws the products of invented models' layers, and is the way to fit
stream-K's constants, which it prints. Judge that fit with `--family model_shapes`.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
import timeit
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.optimize  # type: ignore[import-untyped]

from jax_gpumem._autotune.autotune import jobs_of
from jax_gpumem._autotune.trial import XLA, Trial, TuningCandidate
from jax_gpumem._card import Card
from jax_gpumem._gemm import cost, planner
from jax_gpumem._gemm.arrangement import Arrangement
from jax_gpumem._gemm.config import GemmConfig
from jax_gpumem._ops.dense.cases import model_shapes
from jax_gpumem._ops.dense.cases.benchmark import (
    LARGEST_RANDOM,
    Product,
    layer_products,
    random_products,
)
from jax_gpumem._timing import Pace
from jax_gpumem.bench._families import FAMILIES, parse

# Rounds, and their pace.
_SCREENING_ROUNDS = 3, Pace(warm_up_seconds=0.05, window_seconds=0.004)
_FINAL = 5, Pace(warm_up_seconds=0.05, window_seconds=0.02)
_COLUMNS = "planned", "best", "stream_k", "xla"
_OF_PRODUCTS: dict[str, Any] = {
    name: cases for name, cases in FAMILIES.items() if {*map(type, cases)} == {Product}
}


def measure(case: Product) -> dict[str, Any]:
    operands = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes)
    (job,) = jobs_of(functools.partial(case.ours, "cuda"), *operands)
    if isinstance(job, str):
        sys.exit(job)
    space: Any = job.space
    plan = functools.partial(planner.choose_config, space.problem, job.card, plain=True)
    planning = statistics.median(timeit.repeat(plan, number=1))

    trial = Trial(space, report=lambda _: None)
    configs = space.shortlist()
    configs += [_whole(x) for x in configs if x.stream_k > 1]
    admitted = trial.admit(TuningCandidate("cuda", config) for config in configs)
    times = trial.microseconds(admitted, *_SCREENING_ROUNDS)
    # The least of many noisy times reads low, so the winner is timed afresh.
    planned, best = TuningCandidate("cuda", space.complete(None)), min(times, key=times.__getitem__)
    streamed = min((x for x in times if x.config.stream_k > 1), key=times.__getitem__, default=None)
    final = trial.microseconds(trial.admit(filter(None, [planned, best, streamed, XLA])), *_FINAL)
    return {
        "case": str(case),
        "planned": final[planned],
        "best": min(t for x, t in final.items() if x != XLA),
        "stream_k": streamed and final[streamed],
        "xla": final[XLA],
        "fix_ups": list(_fix_ups(space.problem, {x.config: t for x, t in times.items()}, job.card)),
        "planning_seconds": planning,
        "times": [(dataclasses.asdict(x.config), t) for x, t in times.items() if x.config],
    }


def _whole(config: GemmConfig) -> GemmConfig:
    return dataclasses.replace(config, stream_k=1)


def _fix_ups(problem: Arrangement, times: dict[Any, float], card: Card) -> Iterator[list[float]]:
    """For each stream-K config: its `fix_up_terms`, the time that they took, and its whole time.

    The same tiles without stream-K show how far off the rest of the model is for this product.
    """
    for config in (x for x in times if x.stream_k > 1 and _whole(x) in times):
        table = cost.Table([config, _whole(config)], card)
        work = cost.Workload.of(problem)
        terms = cost.fix_up_terms(work, table.blocks(work, problem.m.size), table, card)[0]
        streamed, whole = cost.predicted(problem, table, card)
        rest = (streamed - terms @ cost.FIX_UP) * times[_whole(config)] / whole
        yield [*terms, times[config] - rest, times[config]]


def _report_stream_k(rows: list[dict[str, Any]]) -> None:
    if not (samples := [x for row in rows for x in row.get("fix_ups", ())]):
        return
    wins = sum(row["stream_k"] == row["best"] for row in rows)
    print(f"Stream-K is the best on {wins} of {len(rows)} shapes.")
    # Errors count relative to the product's time.
    relative = np.array(samples)[:, :-1] / np.array(samples)[:, -1:]
    terms, taken = relative[:, :-1], relative[:, -1]
    fitted = scipy.optimize.nnls(terms * cost.FIX_UP, taken)[0] * cost.FIX_UP
    fitted = np.where(terms.any(axis=0), fitted, cost.FIX_UP)
    before, after = (np.abs(terms @ x - taken).mean() for x in (cost.FIX_UP, fitted))
    print(f"FIX_UP = np.array([{', '.join(f'{x:.3g}' for x in fitted)}])")
    print(f"Over {len(samples)} times, that is off by {after:.1%}, and today's by {before:.1%}.")


def _cases(args: argparse.Namespace) -> Sequence[Product]:
    if args.layers:
        return layer_products(model_shapes.INVENTED, args.shapes, args.seed)
    if args.family:
        return _OF_PRODUCTS[args.family]
    return args.case or random_products(args.shapes, args.seed, args.smallest)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--smallest", type=int, default=1, help="the least M, N and K to draw")
    instead = parser.add_argument_group("instead of random shapes").add_mutually_exclusive_group()
    instead.add_argument("--case", action="append", type=parse)
    instead.add_argument("--family", choices=_OF_PRODUCTS, help="of the benchmark")
    instead.add_argument("--layers", action="store_true", help="draws from invented models")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(argv)
    if args.shapes < 1:
        parser.error(f"--shapes must be at least 1; got {args.shapes}")
    if not 1 <= args.smallest <= LARGEST_RANDOM:
        parser.error(f"--smallest must be from 1 to {LARGEST_RANDOM}; got {args.smallest}")
    rows = []
    for case in _cases(args):
        rows.append(row := measure(case))
        times = "  ".join(f"{name} {row[name]:8.1f}" for name in _COLUMNS if row.get(name))
        print(f"{row['case']:<28}{times}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows), encoding="utf-8")
    ratios = [row["planned"] / row["best"] for row in rows]
    mean, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
    planning = max(row["planning_seconds"] for row in rows)
    print(f"The plan is {mean:.1%} behind the best, and at worst {worst:.1%}.")
    print(f"It takes at most {planning * 1e3:.2f} ms.")
    if leads := [row["xla"] / row["best"] for row in rows if "xla" in row]:
        mean, worst = statistics.geometric_mean(leads), min(leads)
        print(f"XLA's time over the best is {mean:.3f}, and at worst {worst:.3f}.")
    _report_stream_k(rows)


if __name__ == "__main__":
    main()
