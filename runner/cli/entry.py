"""The console script. It imports nothing until it can take a Ctrl-C without a traceback."""

import sys


def main() -> None:
    try:
        from runner.cli.main import main as run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
