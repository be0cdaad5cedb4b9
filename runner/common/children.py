"""Starting a child that a terminal's Ctrl-C does not reach."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from typing import Any

from runner.common.errors import InputError


def detached(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """In a session of its own. A signal to our group can kill it before it gets there, and then it is started again."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # every run starts git through here, before any other child
        hint = "Call signal.signal(signal.SIGCHLD, signal.SIG_DFL) first."
        raise InputError("this program ignores SIGCHLD, so every child would seem to succeed", hint=hint)
    while True:
        child = subprocess.Popen(command, start_new_session=True, **options)
        with contextlib.suppress(OSError):
            if os.getsid(child.pid) != child.pid:
                with child:  # it has run nothing, and read nothing
                    continue
        return child
