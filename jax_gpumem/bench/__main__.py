"""Times jax_gpumem beside its peers, after checking every result."""

import argparse
import concurrent.futures
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax_gpumem as gm
from jax_gpumem.bench import _contenders, _measure
from jax_gpumem.bench._case import Case
from jax_gpumem.bench._families import FAMILIES, RANDOM, parse

try:
    from rich.console import Console
    from rich.progress import track

    from jax_gpumem.bench import _charts, _report
except ModuleNotFoundError as missing:
    sys.exit(f"The benchmark needs {missing.name}: install jax_gpumem with its [bench] extra.")

_CHART_FORMATS = (".png", ".svg", ".pdf")
_LONGEST_WINDOW_MS = 10_000
_MAX_COMPILING_THREADS = 16


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, list[tuple[str, Case]]]:
    parser = argparse.ArgumentParser(prog="python -m jax_gpumem.bench", description=__doc__)
    add = parser.add_argument
    add(
        "families",
        nargs="*",
        metavar="family",
        help=f"{', '.join(FAMILIES)} (default: all but {RANDOM})",
    )
    add("--case", action="append", default=[], help="one of your own, such as 'NT 512x1024x4096'")
    add(
        "--implementation",
        choices=("cuda", "pallas", "xla", "auto"),
        help=f"what 'ours' runs; auto is None (default: cuda, but auto for {RANDOM})",
    )
    peers = _contenders.installed_peers()
    add("--peers", nargs="+", choices=peers, default=peers, help="default: all that are installed")
    add("--rounds", type=int, default=8, help="windows per contender (default: 8)")
    add("--window", type=float, default=100, metavar="MS", help="of each (default: 100)")
    add("--json", type=Path, metavar="FILE", help="write every measurement here")
    add("--chart", type=Path, metavar="FILE", help=f"draw the ratios ({', '.join(_CHART_FORMATS)})")
    args = parser.parse_args(argv)

    # Everything is checked now, so that a long run cannot end in a typing mistake.
    if unknown := [family for family in args.families if family not in FAMILIES]:
        parser.error(f"there is no family {unknown[0]!r}; choose from {', '.join(FAMILIES)}")
    if args.rounds < 1:
        parser.error(f"--rounds must be at least 1; got {args.rounds}")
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
    families = args.families or ([] if custom else [x for x in FAMILIES if x != RANDOM])
    return args, [(family, case) for family in families for case in FAMILIES[family]] + custom


def _compile(
    cases: Sequence[tuple[str, Case]], asked: str | None, progress: Console
) -> list[_measure.Programs]:
    """In parallel, which would disturb any timing, and so before it all."""

    def programs(family: str, case: Case) -> _measure.Programs:
        name: Any = asked or ("auto" if family == RANDOM else "cuda")
        return _measure.Programs(case, None if name == "auto" else name)

    pool = concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILING_THREADS))
    try:
        futures = [pool.submit(programs, *x) for x in cases]
        return [x.result() for x in track(futures, "compiling", console=progress, transient=True)]
    finally:
        pool.shutdown(cancel_futures=True)


def main(argv: Sequence[str] | None = None) -> None:
    args, cases = _parse(argv)
    progress = Console(stderr=True, highlight=False)
    rows = []
    try:
        compiled = list(zip(cases, _compile(cases, args.implementation, progress), strict=True))
        for (family, case), programs in track(
            compiled, "measuring", console=progress, transient=True
        ):
            timing = args.peers, args.rounds, args.window / 1000
            rows.append(_measure.measure(family, programs, *timing))
            progress.print(f"{len(rows)}/{len(cases)}  {case}: ratio {rows[-1].ratio:.3f}")
    except gm.UnsupportedError as error:
        sys.exit(f"{error} To time that, pass --implementation auto.")
    except _measure.WrongResult as error:
        sys.exit(f"Wrong result in {error}")
    finally:
        # Whatever ended the run, what has been measured is kept.
        if rows:
            _report.print_tables(rows, Console(width=None if sys.stdout.isatty() else 120))
            if args.json:
                _report.write_json(rows, args.json)
            if args.chart:
                _charts.write_chart(rows, args.chart)


if __name__ == "__main__":
    main()
