"""Finding what carries a label on an engine, and removing it."""

import contextlib
from typing import Any

import tenacity
from docker.errors import APIError, NotFound
from requests.exceptions import ConnectionError as Unreachable

from runner.hosts.docker.backend import HOST_LABEL
from runner.hosts.docker.engine import Engine
from runner.hosts.protocol import Remnant
from runner.worker.label import Label

_PATIENCE = 30  # seconds for an engine that answers
_PATIENCE_WHEN_DOWN = 3


def survey(engine: Engine) -> list[Remnant]:
    found = []
    for each in _containers(engine, HOST_LABEL):
        if label := Label.parse(each["Labels"][HOST_LABEL]):
            name = (each.get("Names") or [each["Id"]])[0].lstrip("/")
            found.append(Remnant(label, "container", name, each.get("State") == "running"))
    for each in volumes(engine, HOST_LABEL):
        if label := Label.parse(each["Labels"][HOST_LABEL]):
            found.append(Remnant(label, "volume", each["Name"]))
    return found


def destroy(engine: Engine, label: Label) -> None:
    """An engine that keeps refusing is no error here: the survey that follows reports what is left."""

    def out_of_time(state: tenacity.RetryCallState) -> bool:
        down = state.outcome is not None and isinstance(state.outcome.exception(), Unreachable)
        return (state.seconds_since_start or 0) > (_PATIENCE_WHEN_DOWN if down else _PATIENCE)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type((APIError, Unreachable)),
        wait=tenacity.wait_exponential(multiplier=0.005, exp_base=1.3, max=1),
        stop=out_of_time,
        reraise=True,
    )
    with contextlib.suppress(APIError):
        retrying(_remove, engine, f"{HOST_LABEL}={label.text}")


def volumes(engine: Engine, label: str) -> list[dict[str, Any]]:
    return list(engine.volumes(filters={"label": label}).get("Volumes") or [])


def _containers(engine: Engine, label: str) -> list[dict[str, Any]]:
    return list(engine.containers(all=True, filters={"label": label}))


def _remove(engine: Engine, label: str) -> None:
    """While a container is removing itself, the engine answers 409."""
    for container in _containers(engine, label):
        with contextlib.suppress(NotFound):
            engine.remove_container(container["Id"], v=True, force=True)
    for volume in volumes(engine, label):
        with contextlib.suppress(NotFound):
            engine.remove_volume(volume["Name"])
