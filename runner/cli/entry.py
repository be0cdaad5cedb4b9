"""The console script. It imports nothing until it can take a Ctrl-C without a traceback."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage
    sys.setswitchinterval(0.0005)  # or a thread that waits on a host stands behind the imports for 5 ms each time
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")  # looking for them reads every package's metadata
    try:
        from runner.cli.main import main as run

        run()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # so that exiting does not walk every object
