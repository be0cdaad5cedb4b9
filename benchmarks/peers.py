"""The other ways to run a command, each set up once and used in its fastest ordinary form."""

import contextlib
import json
import os
import shlex
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.support import CACHE, Bench, MeasureError, timed

if TYPE_CHECKING:
    from docker import DockerClient

    from tests.testbeds.ssh import Server

Shell = Callable[[str], tuple[float, str]]  # seconds and output of a command, which must succeed

PYTHON, SRT = CACHE / "python/bin/python", CACHE / "npm/node_modules/.bin/srt"


def require(*programs: Path) -> None:
    for program in programs:
        if not program.exists():
            raise MeasureError(f"a peer is not installed: there is no {program}. Run `scripts/setup benchmarks`.")


def srt(bench: Bench, tree: Path) -> Shell:
    """With no network. It makes placeholder files in `tree` while it runs."""
    require(SRT)
    network = {"allowedDomains": [], "deniedDomains": []}
    filesystem = {"denyRead": [], "allowWrite": [str(tree)], "denyWrite": []}
    settings = bench.scratch / "srt.json"
    settings.write_text(json.dumps({"network": network, "filesystem": filesystem}))
    return lambda command: timed(SRT, "--settings", settings, "-c", command, cwd=tree)


@contextlib.contextmanager
def driven(bench: Bench, peer: str, **settings: object) -> Iterator[Shell]:
    """A peer of driver.py."""
    require(PYTHON)
    words = [PYTHON, "-I", Path(__file__).with_name("driver.py"), peer, json.dumps(settings)]
    env = {**os.environ, "MSWEA_SILENT_STARTUP": "1", "MSWEA_GLOBAL_CONFIG_DIR": str(bench.scratch / "mini")}
    with subprocess.Popen(words, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as driver:

        def shell(command: str) -> tuple[float, str]:
            with contextlib.suppress(BrokenPipeError):
                driver.stdin.write(json.dumps(command).encode() + b"\n")
            if not (answer := driver.stdout.readline()):
                raise MeasureError(f"{peer} ended with the error above. Remove {CACHE}/installed, and set up again.")
            return _succeeded(peer, command, *json.loads(answer))

        try:
            yield shell
        finally:
            driver.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                driver.wait(60)
            driver.kill()


@contextlib.contextmanager
def exec_run(client: "DockerClient", image: str, tree: Path) -> Iterator[Shell]:
    options = {"network_mode": "none", "volumes": [f"{tree}:{tree}"], "working_dir": str(tree)}
    container = client.containers.run(image, ["sleep", "infinity"], detach=True, **options)

    def shell(command: str) -> tuple[float, str]:
        started = time.perf_counter()
        code, output = container.exec_run(["bash", "-c", command])
        return _succeeded("docker-py", command, time.perf_counter() - started, code, output.decode())

    try:
        yield shell
    finally:
        container.remove(force=True)


@contextlib.contextmanager
def exec_command(server: "Server", tree: Path) -> Iterator[Shell]:
    import paramiko

    with paramiko.SSHClient() as client, socket.create_connection(("127.0.0.1", server.port), 60) as link:
        # paramiko does not set this, and then every command waits for a delayed acknowledgement.
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.load_system_host_keys(str(server.directory / "known_hosts"))
        login = {"key_filename": str(server.directory / "client"), "allow_agent": False, "look_for_keys": False}
        client.connect("127.0.0.1", server.port, server.user, sock=link, **login)

        def shell(command: str) -> tuple[float, str]:
            started = time.perf_counter()
            stdout = client.exec_command(f"cd {shlex.quote(str(tree))} && {command}", timeout=60)[1]
            output, code = stdout.read(), stdout.channel.recv_exit_status()
            return _succeeded("paramiko", command, time.perf_counter() - started, code, output.decode())

        yield shell


def _succeeded(peer: str, command: str, seconds: float, code: int, output: str) -> tuple[float, str]:
    if code != 0:
        raise MeasureError(f"`{command}` exited with {code} under {peer}: {output}")
    return seconds, output
