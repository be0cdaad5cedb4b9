"""Events in the order in which they began, each held back until the calls before it have their results."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence

from runner.review.logs.model import Event, LoggedCall

_MOST_HELD = 10_000  # beyond this, the oldest call is taken to have no result


class Pending:
    def __init__(self) -> None:
        self._slots: OrderedDict[int, Sequence[Event]] = OrderedDict()
        self._places: dict[object, int] = {}  # of each call that waits, by its id
        self._ids: dict[int, object] = {}
        self._count = 0

    def add(self, *events: Event, waits_as: object = None) -> None:
        self._count += 1
        self._slots[self._count] = events
        if waits_as is not None:
            self._ids.pop(self._places.get(waits_as, 0), None)  # an id that is used again
            self._places[waits_as], self._ids[self._count] = self._count, waits_as

    def waiting(self, key: object) -> list[LoggedCall]:
        """One logged call may take several of ours."""
        held = self._slots[self._places[key]] if key in self._places else ()
        return [event for event in held if isinstance(event, LoggedCall)]

    def settle(self, key: object, events: Sequence[Event], *, final: bool = True) -> None:
        """Put `events` in the place of the call that waits as `key`, or at the end if none does."""
        if key not in self._places:
            self.add(*events)
            return
        self._slots[self._places[key]] = events
        if final:
            del self._ids[self._places.pop(key)]

    def ready(self, *, everything: bool = False) -> Iterator[Event]:
        while self._slots:
            if (first := next(iter(self._slots))) in self._ids:
                if not everything and len(self._slots) <= _MOST_HELD:
                    return
                del self._places[self._ids.pop(first)]
            yield from self._slots.pop(first)
