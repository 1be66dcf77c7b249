"""Lets instructions keep state in the parts of the machine, which need not know of it."""

from collections.abc import Callable
from typing import Any, Self


class Extensible:
    def __init__(self) -> None:
        self._state: dict[Any, Any] = {}
        self.at_exit: list[Callable[[], None]] = []
        """Checks to make once its last thread has exited."""

    def state[T](self, kind: Callable[[Self], T]) -> T:
        """The one `kind(self)`, which is made at its first use."""
        if kind not in self._state:
            self._state[kind] = kind(self)
        return self._state[kind]

    def check_exit(self) -> None:
        for check in self.at_exit:
            check()
