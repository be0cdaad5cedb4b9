"""`rehearse`, but killed with SIGKILL at a chosen moment: just before or just after the nth call of a method."""

import importlib
import os
import signal
import sys

from runner.cli.main import main

when, module, name, nth = sys.argv.pop(1).split()
owner_name, method = name.split(".")
owner = getattr(importlib.import_module(f"runner.{module}"), owner_name)
original, calls = getattr(owner, method), []


def crashing(*args, **kwargs):
    calls.append(None)
    if len(calls) == int(nth):
        if when == "after":
            original(*args, **kwargs)
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*args, **kwargs)


setattr(owner, method, crashing)
main()
