"""Races each example model under `accelerate` against its plain, tuned and PyTorch versions.

`compile_races` gives a `Race` for each model. Each in turn is then trained, checked and timed.
"""

import dataclasses
import statistics
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_gpumem._cases.benchmark import NotApplicable
from jax_gpumem._options import Implementation
from jax_gpumem._timing import Pace, time_in_turns
from jax_gpumem.bench._examples import example
from jax_gpumem.bench._measure import OURS, WrongResult, reason_for
from jax_gpumem.bench._model_contenders import (
    DoesNotFit,
    JaxRun,
    Run,
    SharedState,
    TorchRun,
    check_room,
)
from jax_gpumem.bench._model_programs import BATCH, PLAIN, STATE, TUNED, ModelPrograms
from jax_gpumem.bench._threads import compiling_threads

MODELS, TORCH = "models", "torch"
TITLES = {OURS: "ours", PLAIN: "Plain", TUNED: "Tuned", TORCH: "PyTorch"}
STEPS = 100
# Of the reference's loss, at any step. Rounding differs, and training amplifies that.
_LOSS_TOLERANCE = 0.05
# A step can take as long as another family's whole window.
_WINDOW_FACTOR = 4
_WARM_UP_WINDOWS = 2


@dataclasses.dataclass(frozen=True)
class ModelRow:
    """Its mappings are by contender."""

    name: str
    peers: tuple[str, ...]
    """Those that the ratio is against, whether or not they ran."""
    windows: dict[str, list[float]]
    """Seconds per step."""
    losses: dict[str, list[float]]
    peak_bytes: dict[str, int]
    compile_seconds: dict[str, float]
    """It is empty if everything was compiled side by side."""
    excluded: dict[str, str]
    """The contenders that are missing, failed or were wrong, with the reason."""
    torch_attention: str | None

    def seconds(self, contender: str) -> float:
        return statistics.fmean(self.windows[contender])

    @property
    def reference(self) -> str | None:
        return _reference_among(self.losses)

    def loss_gap(self, contender: str) -> float | None:
        if not self.reference:
            return None
        return _largest_gap(self.losses[contender], self.losses[self.reference])

    @property
    def fastest_peer(self) -> str | None:
        return min((x for x in self.peers if x in self.windows), key=self.seconds, default=None)

    @property
    def ratio(self) -> float | None:
        """None if no peer ran, because Plain's time in its place would flatter us."""
        return self.seconds(self.fastest_peer) / self.seconds(OURS) if self.fastest_peer else None

    @property
    def plain_ratio(self) -> float | None:
        return self.seconds(PLAIN) / self.seconds(OURS) if PLAIN in self.windows else None


class Race:
    """A model's contenders. They hold the card's memory from `train` until `time` returns."""

    def __init__(
        self,
        name: str,
        workload: Any,
        peers: Sequence[str],
        implementation: Implementation | None,
        side_by_side: bool,
    ) -> None:
        self._name, self._model, self._side_by_side = name, workload.model, side_by_side
        experts = (TUNED, TORCH) if workload.has_torch_twin else (TUNED,)
        self._peers = (PLAIN,) if workload.model is None else experts
        self._runs: dict[str, Run] = {}
        self._excluded: dict[str, str] = {}
        # Ours is JAX's last, since a run that fails loses the state that they share.
        self._entrants = [PLAIN, TUNED, OURS, TORCH]
        for peer in {TUNED, TORCH} - (set(self._peers) & set(peers)):
            self._entrants.remove(peer)
        if workload.needs_accelerating:
            self._entrants.remove(PLAIN)  # Even compiling it would fill the card.
            self._excluded[PLAIN] = reason_for(DoesNotFit("XLA needs more memory than a card has"))
        self.programs = ModelPrograms(workload, self._entrants, implementation)

    def train(self, steps: int = STEPS) -> dict[str, list[float]]:
        """The losses of each contender, from the same weights and on the same batches."""
        self._runs = {}
        key, *batch_keys = jax.random.split(jax.random.key(0), 1 + steps)
        batches = [self.programs[BATCH].run(x) for x in batch_keys]
        states: dict[str, SharedState] = {}

        def start(contender: str) -> Run:
            if contender == TORCH:
                return TorchRun(self._model, self.programs[STATE].run(key)[0], batches)
            check_room(step := self.programs[contender])
            kind = self.programs.state_for(contender)
            state = states.setdefault(kind, SharedState(self.programs[kind]))
            state.restart(key)
            return JaxRun(step, state, batches)

        runs = {}
        for contender in self._entrants:
            try:
                runs[contender] = start(contender)
            except Exception as error:  # Another library's failure should not cost the whole run.
                if contender == OURS:
                    raise
                self._excluded[contender] = reason_for(error)
                if not isinstance(error, ModuleNotFoundError | NotApplicable | DoesNotFit):
                    traceback.print_exception(error)  # A compiler's first line seldom says enough.
        self._runs = {x: runs[x] for x in TITLES if x in runs}
        return {x: run.losses for x, run in self._runs.items()}

    def check(self) -> None:
        """Raises `WrongResult` if our losses part from the reference's. Drops a peer whose do."""
        if not (reference := _reference_among(self._runs)):
            return
        expected = self._runs[reference].losses
        for contender, run in list(self._runs.items()):
            if not (gap := _largest_gap(run.losses, expected)) <= _LOSS_TOLERANCE:
                error = WrongResult(
                    f"{self._name}: a loss is off by {gap:.1%} from {TITLES[reference]}'s;"
                    f" the limit is {_LOSS_TOLERANCE:.0%}"
                )
                if contender == OURS:
                    raise error
                self._excluded[contender] = reason_for(error)
                del self._runs[contender]

    def time(self, rounds: int, window_seconds: float) -> ModelRow:
        runs, self._runs = self._runs, {}
        window = _WINDOW_FACTOR * window_seconds
        pace = Pace(_WARM_UP_WINDOWS * window, window)
        compile_seconds = {x: run.compile_seconds for x, run in runs.items()}
        return ModelRow(
            self._name,
            self._peers,
            windows=time_in_turns({x: run.repeat for x, run in runs.items()}, rounds, pace),
            losses={x: run.losses for x, run in runs.items()},
            peak_bytes={x: run.peak_bytes for x, run in runs.items()},
            compile_seconds={} if self._side_by_side else compile_seconds,
            excluded=self._excluded,
            torch_attention=getattr(runs.get(TORCH), "attention", None),
        )


def workloads() -> Mapping[str, Any]:
    return example("steps").FULL_SIZE


def compile_races(
    models: Mapping[str, Any],
    peers: Sequence[str] = (TUNED, TORCH),
    implementation: Implementation | None = None,
    side_by_side: bool = False,
    report: Callable[[str], None] = print,
) -> dict[str, Race]:
    """Unless `side_by_side`, the programs whose compile times count go first, one at a time."""
    jax.devices()  # As in a program that has made its arrays, `accelerate` then knows the card.
    races = {x: Race(x, models[x], peers, implementation, side_by_side) for x in models}
    with compiling_threads() as pool:
        for name, race in () if side_by_side else races.items():
            race.programs.compile_cold(pool)
            report(f"{name}: ours compiled in {race.programs[OURS].compile_seconds:.0f} s")
        for race in races.values():
            race.programs.start_the_rest(pool)
    with compiling_threads() as pool:
        for race in races.values():
            race.programs.retry_alone(pool)
    return races


def _reference_among(contenders: Collection[str]) -> str | None:
    """The contender whose losses the others must follow."""
    return next((x for x in (PLAIN, TUNED, TORCH) if x in contenders), None)


def _largest_gap(losses: Sequence[float], expected: Sequence[float]) -> float:
    return float(np.abs(np.divide(losses, expected) - 1).max())
