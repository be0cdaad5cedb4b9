"""Runs in the peers' virtualenv: `python driver.py PEER SETTINGS`.

Each line of input is a command, and each answer is [seconds, exit code, output], both as JSON. The clock runs here,
so a peer does not pay for the pipe.
"""

import asyncio
import contextlib
import json
import logging
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

Execute = Callable[[str], tuple[int, str]]


@contextlib.contextmanager
def swerex(tree: str, env: dict[str, str], bash: str) -> Iterator[Execute]:
    from swerex.runtime.abstract import Command
    from swerex.runtime.remote import RemoteRuntime

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    token = secrets.token_hex()
    serve = [sys.executable, "-m", "swerex.server", "--host=127.0.0.1", f"--port={port}", f"--auth-token={token}"]
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    with subprocess.Popen(["setpriv", "--pdeathsig", "TERM", *serve], **quiet) as server, asyncio.Runner() as loop:
        runtime = RemoteRuntime(host="http://127.0.0.1", port=port, auth_token=token)

        def execute(command: str) -> tuple[int, str]:
            response = loop.run(runtime.execute(Command(command=[bash, "-c", command], cwd=tree, env=env)))
            return response.exit_code, response.stdout

        try:
            loop.run(runtime.wait_until_alive(timeout=60))
            yield execute
        finally:
            server.terminate()


@contextlib.contextmanager
def mini(tree: str, image: str) -> Iterator[Execute]:
    from minisweagent.environments.docker import DockerEnvironment

    # Its default interpreter is a login shell, which nobody else has to start.
    run_args = ["--rm", "--network=none", f"--volume={tree}:{tree}"]
    environment = DockerEnvironment(image=image, cwd=tree, run_args=run_args, interpreter=["bash", "-c"])

    def execute(command: str) -> tuple[int, str]:
        result = environment.execute({"command": command})
        return result["returncode"], result["output"]

    try:
        yield execute
    finally:
        # Its own clean-up goes on in the background for ten seconds, into the next measure.
        container, environment.container_id = environment.container_id, None
        subprocess.run(["docker", "rm", "--force", container], capture_output=True, timeout=60)


def main() -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.INFO)
    with {"swerex": swerex, "mini": mini}[sys.argv[1]](**json.loads(sys.argv[2])) as execute:
        for line in sys.stdin:
            command = json.loads(line)
            started = time.perf_counter()
            code, output = execute(command)
            print(json.dumps([time.perf_counter() - started, code, output]), file=answers, flush=True)


if __name__ == "__main__":
    main()
