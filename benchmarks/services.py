"""The tests' private Docker engine and SSH server. Neither can be reached from another machine."""

import contextlib
import os
from collections.abc import Iterator
from unittest import mock

import docker
import pytest

from benchmarks.support import MeasureError
from tests.testbeds import ssh
from tests.testbeds.docker import BUSYBOX, DEBIAN, running_engine

__all__ = ["BUSYBOX", "DEBIAN", "docker_engine", "ssh_server"]


@contextlib.contextmanager
def docker_engine() -> Iterator[docker.DockerClient]:
    """A client. Meanwhile this is also the engine that rehearse and the `docker` command find."""
    with _required(), running_engine() as engine:
        env = {name: value for name, value in os.environ.items() if not name.startswith("DOCKER_")} | engine.env
        with mock.patch.dict(os.environ, env, clear=True), contextlib.closing(docker.from_env()) as client:
            yield client


@contextlib.contextmanager
def ssh_server() -> Iterator[ssh.Server]:
    with _required(), ssh.serving() as server:
        yield server


@contextlib.contextmanager
def _required() -> Iterator[None]:
    """What makes a test skip is an error here."""
    try:
        yield
    except (pytest.skip.Exception, pytest.fail.Exception) as reason:
        raise MeasureError(reason.msg) from None
