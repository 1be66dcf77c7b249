"""Deals the cases to worker processes, replaces one that dies or hangs, and reports."""

import collections
import itertools
import multiprocessing
import multiprocessing.connection
import tempfile
import time

from tests.soak import cases, guards, worker

_START_SECONDS, _PROGRESS_SECONDS = 180, 15
_MOST_FAILURES = 25


class Worker:
    def __init__(self, serve, *arguments):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, *arguments), daemon=True)
        self.process.start()
        theirs.close()
        self.device, self.numbers, self.heard = None, [], time.monotonic()

    def stop(self):
        self.process.kill()
        self.process.join()

    def message(self, patience):
        """What it has sent, if anything. Its death or silence is an error in its case."""
        try:
            if self.connection.poll():
                self.heard = time.monotonic()
                return self.connection.recv()
            patience = patience if self.device else _START_SECONDS
            if time.monotonic() - self.heard < patience:
                return None
            fault = f"hung for {patience} s"
        except (EOFError, ConnectionError):
            self.process.join(5)
            fault = f"ended with status {self.process.exitcode}"
        if self.device is None:
            raise RuntimeError(f"a worker {fault} as it started; its message is above")
        return cases.Outcome(self.numbers[0], "error", f"the worker {fault}")


def outcomes(start_worker, workers, numbers, count, patience):
    """Runs the first `count` of `numbers` that are not refused."""
    pool, idle, owed = [start_worker() for _ in range(workers)], [], count
    try:
        while pool:
            multiprocessing.connection.wait([x.connection for x in pool], timeout=1)
            for one in list(pool):
                if (message := one.message(patience)) is None:
                    continue
                if one.device is None:
                    one.device = message
                else:
                    one.numbers.pop(0)
                    owed += message.verdict == "refused"
                    yield one.device, message
                    # A fault spoils a CUDA context for good.
                    if message.verdict == "error" and (one.numbers or owed):
                        one.stop()
                        pool[pool.index(one)] = replacement = start_worker()
                        replacement.numbers = one.numbers
                        continue
                if not one.numbers:
                    one.numbers = list(itertools.islice(numbers, min(owed, cases.GROUP)))
                    owed -= len(one.numbers)
                if one.numbers:
                    one.connection.send(one.numbers[0])
                else:
                    pool.remove(one)
                    idle.append(one)
    finally:
        for one in pool + idle:
            one.process.kill()
        for one in pool + idle:
            one.process.join()


def main(settings):
    """Whether every case ran and passed."""
    numbers = iter(settings.only or range(2 * settings.count))  # It ends even if all are refused.
    count = len(settings.only) if settings.only else settings.count
    workers = min(settings.workers, -(-count // cases.GROUP))
    seen, device, start = [], "no device", time.monotonic()
    reported, failures = start, 0
    with tempfile.TemporaryDirectory() as folder:
        wrapper = None if settings.xla else guards.build_wrapper(folder)
        start_worker = lambda: Worker(worker.serve, settings, wrapper)  # noqa: E731
        stream = outcomes(start_worker, workers, numbers, count, settings.patience)
        try:
            for device, outcome in stream:  # noqa: B007 (the summary names it)
                seen.append(outcome)
                failures += outcome.verdict in ("wrong", "error")
                if failures == _MOST_FAILURES:
                    print(f"Stopped after {failures} failures.")
                    break
                if time.monotonic() - reported > _PROGRESS_SECONDS:
                    reported = time.monotonic()
                    print(f"{reported - start:.0f} s: {len(seen)} cases, {failures} failed")
        except KeyboardInterrupt:
            print("Interrupted.")
        finally:
            stream.close()
            passed = _report(seen, settings)
    print(f"{passed} of {count} passed on {device}, in {time.monotonic() - start:.0f} s.")
    return passed == count


def _report(seen, settings):
    """Returns how many passed."""
    replay = f"python -m tests.soak cases{' --xla' * settings.xla} --seed {settings.seed} --only"
    rows = collections.defaultdict(collections.Counter)
    for outcome in sorted(seen, key=lambda x: x.number):
        family = cases.family_of(outcome.number).__name__
        if failed := outcome.verdict in ("wrong", "error"):
            print(f"FAILED {family} on {outcome.implementation}: {outcome.description}")
            print(f"  {outcome.detail.strip()}\n  {replay} {outcome.number}")
        column = outcome.implementation if outcome.verdict == "passed" else "refused"
        for row in rows[family], rows["all"]:
            row["failed" if failed else column] += 1
            row.update(guarded=outcome.guarded, elements=outcome.elements)
    columns = *(["xla"] if settings.xla else ["cuda", "pallas"]), "failed", "refused"
    columns += "guarded", "elements"
    print(f"{'':18}", *(f"{name:>10}" for name in columns))
    for family in sorted(rows, key=lambda name: (name == "all", name)):
        print(f"{family:18}", *(f"{rows[family][name]:10}" for name in columns))
    return sum(outcome.verdict == "passed" for outcome in seen)
