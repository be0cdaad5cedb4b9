"""What differs from one agent program to the next: how it is started, and how its output is read."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from runner.agents.child import Place


@dataclass(frozen=True)
class Said:
    text: str
    role: str = "assistant"


@dataclass(frozen=True)
class Identified:
    version: str | None = None
    model: str | None = None


@dataclass(frozen=True)
class Announced:
    """It is about to make this call, so all that it said before has been printed."""

    name: str
    args: Any


@dataclass(frozen=True)
class Complained:
    text: str
    failed: bool = False  # whatever its exit code


@dataclass(frozen=True)
class Escaped:
    """It has a way to act that the policy does not see."""

    how: str


Event = Said | Identified | Announced | Complained | Escaped


class Adapter:
    """For a program that prints JSON Lines. One object may serve many runs at once, so it keeps no state."""

    install: ClassVar[str] = ""
    announces: ClassVar[bool] = False

    def __init__(self, name: str, program: str, arguments: Sequence[str]) -> None:
        self.name, self.program, self.arguments = name, program, tuple(arguments)

    def launch(self, place: Place, call_seconds: int) -> tuple[list[str], dict[str, str]]:
        """The command and its extra variables. The agent must be willing to wait `call_seconds` for a tool."""
        raise NotImplementedError

    def read(self, lines: Sequence[str]) -> Iterator[Event]:
        for line in filter(str.strip, lines):
            try:
                events = list(self._row(json.loads(line)))
            except (ValueError, RecursionError, LookupError, TypeError, AttributeError):
                events = [Complained(line)]  # no row that this release knows
            yield from events

    def _row(self, row: Any) -> Iterator[Event]:
        raise NotImplementedError

    def model_in(self, meta: Mapping[str, Any]) -> str | None:
        """The model, if a call's metadata names it."""
        return None
