"""How a batch tells its caller what is going on."""

from collections.abc import Sequence

from runner.batch.results import EntryResult


class Watcher:
    """This one ignores it all. `notice` may be called from any thread, and the rest from the batch's own."""

    def waiting(self, text: str) -> None:
        """What the batch as a whole is doing, when that is not running entries."""

    def notice(self, text: str) -> None:
        """Something that the user should know. No text comes twice."""

    def started(self, total: int, finished: Sequence[EntryResult]) -> None:
        """Every entry is valid, and these need no run."""

    def running(self, names: Sequence[str]) -> None:
        """Called several times a second."""

    def finished(self, result: EntryResult) -> None:
        """An entry has its result."""
