"""Everything that a user chooses about one rehearsal."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from runner.bundle.request import Request


@dataclass(frozen=True)
class Options:
    request: Request = field(default_factory=Request)
    host: str = "auto"
    image: str | None = None
    ssh_config: str | None = None
    timeout: float | None = None  # for each command, in place of the policy's
    waive: Collection[str] = ()
    use_cache: bool = True  # False runs the set-up afresh, and caches that
    out: Path | None = None
