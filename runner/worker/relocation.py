"""Showing a toolchain elsewhere when the machine has it in /workspace, which in a host is the project's."""

from __future__ import annotations

import contextlib
import os
import re

from runner.worker.toolchain import Toolchain, is_under

_TAKEN, _ELSEWHERE = "/workspace", "/opt/rehearse"
_LOCAL = "/usr/local/bin"  # its links may lead into an installation
_LONGEST_SCRIPT = 32 << 10  # it must fit in a pipe


def shown(path: str) -> str:
    return _ELSEWHERE + path if is_under(path, _TAKEN) else path


def relocate(toolchain: Toolchain) -> None:
    """Links, scripts and virtualenvs name an installation by its whole path, so they are made to follow it."""
    installations = [top for top in toolchain.installations if is_under(top, _TAKEN)]
    if not installations:
        return
    named = re.compile(rf"(?<![\w./-])(?=({'|'.join(map(re.escape, installations))})(?![\w.-]))")
    system = [_LOCAL] if os.path.realpath(_LOCAL) == _LOCAL else []
    for inside, source in [*toolchain.mounts.items(), *zip(system, system)]:
        if inside.endswith("/pyvenv.cfg"):
            toolchain.written[inside] = named.sub(_ELSEWHERE, _start_of(source))
        elif inside.endswith("/bin") and os.access(source, os.R_OK):
            _rewrite(toolchain, inside, source, named)
    toolchain.mounts = {shown(inside): source for inside, source in toolchain.mounts.items()}
    toolchain.written = {shown(inside): text for inside, text in toolchain.written.items()}
    toolchain.emptied, toolchain.python = set(map(shown, toolchain.emptied)), shown(toolchain.python)
    for name, value in toolchain.env.items():
        paths = ((path, os.path.realpath(path)) for path in value.split(":"))
        toolchain.env[name] = ":".join(shown(real if is_under(real, _TAKEN) else path) for path, real in paths)


def _rewrite(toolchain: Toolchain, folder: str, source: str, named: re.Pattern[str]) -> None:
    """Nothing can be mounted on a link, so a folder of programs in which any must change is put together anew."""
    links, scripts, others, changed = {}, {}, {}, False
    for entry in os.scandir(source):
        inside = f"{folder}/{entry.name}"
        if entry.is_symlink():
            link = os.readlink(entry)
            links[shown(inside)] = target = shown(os.path.normpath(os.path.join(folder, link)))
            changed |= target != os.path.normpath(os.path.join(shown(folder), link))
        elif (text := _start_of(entry.path)).startswith("#!") and entry.stat().st_size <= _LONGEST_SCRIPT:
            scripts[inside] = named.sub(_ELSEWHERE, text)
            changed |= scripts[inside] != text
        else:
            others[inside] = entry.path
    if changed:
        toolchain.emptied.add(folder)
        toolchain.links.update(links)
        toolchain.mounts.update(others)
        toolchain.written = {**scripts, **toolchain.written}


def _start_of(path: str) -> str:
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fsdecode(file.read(_LONGEST_SCRIPT))
    return ""
