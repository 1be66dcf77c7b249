"""Times jax_gpumem beside its peers, after checking every result."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax_gpumem as gm
from jax_gpumem._cases.benchmark import RANDOM, Case
from jax_gpumem._options import Implementation
from jax_gpumem.bench import _contenders, _measure, _models
from jax_gpumem.bench._families import FAMILIES, parse
from jax_gpumem.bench._model_contenders import leave_room_for_torch
from jax_gpumem.bench._model_programs import TUNED
from jax_gpumem.bench._models import MODELS, TORCH
from jax_gpumem.bench._threads import compiling_threads

_NEEDS_EXTRA = "The benchmark needs {}: install jax_gpumem with its [bench] extra."

try:
    from rich.console import Console
    from rich.progress import track

    from jax_gpumem.bench import _charts, _report
except ModuleNotFoundError as missing:
    sys.exit(_NEEDS_EXTRA.format(missing.name))

_CHART_FORMATS = (".png", ".svg", ".pdf")
_LONGEST_WINDOW_MS = 10_000


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[tuple[str, Case]]]:
    parser = argparse.ArgumentParser(prog="python -m jax_gpumem.bench", description=__doc__)
    add, known = parser.add_argument, [*FAMILIES, MODELS]
    add(
        "families",
        nargs="*",
        metavar="family",
        help=f"{', '.join(known)} (default: all but {RANDOM})",
    )
    add("--case", action="append", default=[], help="one of your own, such as 'NT 512x1024x4096'")
    add("--model", action="append", default=[], help=f"one of the family {MODELS}, such as gpt2")
    add(
        "--implementation",
        choices=("cuda", "pallas", "xla", "auto"),
        help=f"what 'ours' runs; auto is None (default: cuda, but auto for {RANDOM} and {MODELS})",
    )
    peers = [*_contenders.PEERS, TUNED]
    add(
        "--peers",
        nargs="+",
        choices=peers,
        help=f"{TUNED} is for {MODELS} alone (default: all that are installed)",
    )
    add(
        "--side-by-side",
        action="store_true",
        help=f"compile all of {MODELS} at once, which is quicker but gives no compile times",
    )
    add(
        "--steps",
        type=int,
        default=_models.STEPS,
        help=f"over which each model's losses are checked (default: {_models.STEPS})",
    )
    add("--rounds", type=int, default=8, help="windows per contender (default: 8)")
    add("--window", type=float, default=100, metavar="MS", help="of each (default: 100)")
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--chart", type=Path, metavar="FILE", help=f"draw the ratios ({', '.join(_CHART_FORMATS)})")
    args = parser.parse_args(argv)

    # Everything is checked now, so that a long run cannot end in a typing mistake.
    if unknown := [family for family in args.families if family not in known]:
        parser.error(f"there is no family {unknown[0]!r}; choose from {', '.join(known)}")
    for name in "rounds", "steps":
        if (count := getattr(args, name)) < 1:
            parser.error(f"--{name} must be at least 1; got {count}")
    if not 0 < args.window <= _LONGEST_WINDOW_MS:
        parser.error(f"--window must be above 0, up to {_LONGEST_WINDOW_MS}; got {args.window}")
    for path in filter(None, (args.json, args.chart)):
        if path.is_dir() or not path.parent.is_dir():
            parser.error(f"{path} must be a file in a folder that exists")
    if args.chart and args.chart.suffix.lower() not in _CHART_FORMATS:
        parser.error(f"--chart must end in one of {', '.join(_CHART_FORMATS)}; got {args.chart}")
    try:
        custom = [("custom", parse(text)) for text in args.case]
    except ValueError as error:
        parser.error(f"--case {error}")
    everything = [] if custom or args.model else [x for x in known if x != RANDOM]
    families = args.families or everything
    try:
        models = _models.workloads() if MODELS in families or args.model else {}
    except ModuleNotFoundError as missing:
        sys.exit(_NEEDS_EXTRA.format(missing.name))
    if unknown := [name for name in args.model if name not in models]:
        parser.error(f"there is no model {unknown[0]!r}; choose from {', '.join(models)}")
    args.op_peers = [x for x in args.peers or _contenders.installed_peers() if x != TUNED]
    # A model's ratio is against two peers, so the report says why one is missing.
    args.model_peers = args.peers or peers
    args.models = {x: models[x] for x in (models if MODELS in families else args.model)}
    return args, [(x, case) for x in families for case in FAMILIES.get(x, ())] + custom


def _implementation(family: str, asked: str | None) -> Implementation | None:
    name: Any = asked or ("auto" if family in (RANDOM, MODELS) else "cuda")
    return None if name == "auto" else name


def _compile(
    cases: Sequence[tuple[str, Case]], asked: str | None, progress: Console
) -> list[_measure.Programs]:
    """In parallel, which would disturb any timing, and so before it all."""

    def programs(family: str, case: Case) -> _measure.Programs:
        return _measure.Programs(case, _implementation(family, asked))

    with compiling_threads() as pool:
        futures = [pool.submit(programs, *x) for x in cases]
        return [x.result() for x in track(futures, "compiling", console=progress, transient=True)]


def _publish(
    rows: Sequence[_measure.Row], models: Sequence[_models.ModelRow], args: argparse.Namespace
) -> None:
    console = Console(width=None if sys.stdout.isatty() else 120)
    _report.print_tables(rows, console)
    if models:
        _report.print_models(models, console)
    report = _report.as_json(rows, models)
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    if args.chart:
        _charts.write_chart(report, args.chart)


def main(argv: Sequence[str] | None = None) -> None:
    args, cases = _parse(argv)
    if args.models and TORCH in args.op_peers:
        leave_room_for_torch()
    progress = Console(stderr=True, highlight=False)
    rows, models, timing = [], [], (args.rounds, args.window / 1000)
    try:
        compiled = list(zip(cases, _compile(cases, args.implementation, progress), strict=True))
        for (family, case), programs in track(
            compiled, "measuring", console=progress, transient=True
        ):
            rows.append(_measure.measure(family, programs, args.op_peers, *timing))
            progress.print(f"{len(rows)}/{len(cases)}  {case}: ratio {rows[-1].ratio:.3f}")
        implementation = _implementation(MODELS, args.implementation)
        races = _models.compile_races(
            args.models, args.model_peers, implementation, args.side_by_side, progress.print
        )
        for race in races.values():
            race.train(args.steps)
            race.check()
            models.append(race.time(*timing))
            progress.print(_report.summary(models[-1]), markup=False)
    except gm.UnsupportedError as error:
        sys.exit(f"{error} To time that, pass --implementation auto.")
    except _measure.WrongResult as error:
        sys.exit(f"Wrong result in {error}")
    finally:
        # Whatever ended the run, what has been measured is kept.
        if rows or models:
            _publish(rows, models, args)


if __name__ == "__main__":
    main()
