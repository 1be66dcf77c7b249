"""Times the planner's choice beside autotune's shortlist, on seeded random shapes. Needs a GPU.

The JSON holds every time, for fitting the constants of jax_gpumem/_gemm/cost.py. Judge a fit on
another seed.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
import timeit
from pathlib import Path
from typing import Any

import jax

from jax_gpumem._autotune.autotune import jobs_of
from jax_gpumem._autotune.trial import Trial, TuningCandidate
from jax_gpumem._gemm import planner
from jax_gpumem._ops.dense.cases.benchmark import LARGEST_RANDOM, Product, random_products
from jax_gpumem._timing import Pace
from jax_gpumem.bench._families import parse

# Rounds, and their pace.
_SCREENING_ROUNDS = 3, Pace(warm_up_seconds=0.05, window_seconds=0.004)
_FINAL = 5, Pace(warm_up_seconds=0.05, window_seconds=0.02)


def measure(case: Product) -> dict[str, Any]:
    operands = (jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes)
    (job,) = jobs_of(functools.partial(case.ours, "cuda"), *operands)
    if isinstance(job, str):
        sys.exit(job)
    space: Any = job.space
    plan = functools.partial(planner.choose_config, space.problem, job.card)
    planning = statistics.median(timeit.repeat(plan, number=1))

    trial = Trial(space, report=lambda _: None)
    configs = space.shortlist()
    admitted = trial.admit(TuningCandidate("cuda", config) for config in configs)
    times = trial.microseconds(admitted, *_SCREENING_ROUNDS)
    # The least of many noisy times reads low, so the winner is timed afresh.
    planned, best = TuningCandidate("cuda", space.complete(None)), min(times, key=times.__getitem__)
    final = trial.microseconds(list({planned, best}), *_FINAL)
    return {
        "case": str(case),
        "planned": final[planned],
        "best": min(final.values()),
        "planning_seconds": planning,
        "times": [(dataclasses.asdict(x.config), t) for x, t in times.items() if x.config],
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--smallest", type=int, default=1, help="the least M, N and K to draw")
    parser.add_argument("--case", action="append", type=parse, help="instead of random shapes")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(argv)
    if args.shapes < 1:
        parser.error(f"--shapes must be at least 1; got {args.shapes}")
    if not 1 <= args.smallest <= LARGEST_RANDOM:
        parser.error(f"--smallest must be from 1 to {LARGEST_RANDOM}; got {args.smallest}")
    rows = []
    for case in args.case or random_products(args.shapes, args.seed, args.smallest):
        rows.append(row := measure(case))
        times = "  ".join(f"{name} {row[name]:8.1f}" for name in ("planned", "best"))
        print(f"{row['case']:<28}{times}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows), encoding="utf-8")
    ratios = [row["planned"] / row["best"] for row in rows]
    mean, worst = statistics.geometric_mean(ratios) - 1, max(ratios) - 1
    planning = max(row["planning_seconds"] for row in rows)
    print(f"The plan is {mean:.1%} behind the best, and at worst {worst:.1%}.")
    print(f"It takes at most {planning * 1e3:.2f} ms.")


if __name__ == "__main__":
    main()
