"""Finding a backend by what the user wrote, or by what a lease stored. Each backend loads only when it is used."""

from collections.abc import Mapping
from typing import Any

from runner.hosts.protocol import Backend
from runner.model.errors import InputError


def candidates(host: str, *, image: str | None = None, ssh_config: str | None = None) -> list[Backend]:
    """The backends to try, in order: the next is used only where no sandbox can run on the one before."""
    if host in ("auto", "local") and not image:
        return [at({"kind": "local"})]
    raise InputError(f"there is no host {host!r}", hint="Use `local`.")


def at(address: Mapping[str, Any]) -> Backend:
    if address.get("kind") == "local":
        from runner.hosts.local import LocalBackend

        return LocalBackend()
    raise InputError(f"this release has no host of kind {address.get('kind')!r}", hint="Upgrade rehearse.")
