"""HTTP to an engine through `ssh HOST docker system dial-stdio`, as the `docker` command does it.

docker-py has two such transports. One ignores most of the user's SSH configuration; the other has no timeouts.
"""

import shlex
import socket
from typing import Any
from urllib.parse import urlsplit

from requests.adapters import HTTPAdapter
from urllib3 import HTTPConnectionPool
from urllib3.connection import HTTPConnection

from runner.hosts.docker.endpoint import Endpoint
from runner.hosts.streams import ProcessStream


class _Ssh(ProcessStream):
    def connection(self) -> socket.socket:
        return self._socket.dup()


class DialAdapter(HTTPAdapter):
    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__()
        self._children: list[_Ssh] = []
        children, command = self._children, _command(endpoint)

        class Connection(HTTPConnection):
            def connect(self) -> None:
                children.append(_Ssh(command))
                self.sock = children[-1].connection()

        class Pool(HTTPConnectionPool):
            ConnectionCls = Connection

        pools: Any = self.poolmanager
        pools.pool_classes_by_scheme = {"http": Pool}

    def last_words(self) -> str:
        return self._children[-1].diagnosis() if self._children else ""

    def close(self) -> None:
        super().close()
        while self._children:
            child = self._children.pop()
            child.process.terminate()
            child.close()


def _command(endpoint: Endpoint) -> list[str]:
    parts = urlsplit(endpoint.engine)
    options = {"-F": endpoint.ssh_config, "-l": parts.username, "-p": parts.port}
    flags = [str(word) for pair in options.items() if pair[1] for word in pair]
    engine = ["--host", f"unix://{parts.path}"] if parts.path.strip("/") else []
    remote = shlex.join(["docker", *engine, "system", "dial-stdio"])
    return ["ssh", "-T", "-o", "BatchMode=yes", *flags, "--", str(parts.hostname), remote]
