"""From `--agent` to an Agent."""

import math
import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence

from runner.agents.agent import Agent
from runner.agents.claude import Claude
from runner.agents.codex import Codex
from runner.agents.command import Command
from runner.agents.gemini import Gemini
from runner.agents.mini import Mini
from runner.agents.opencode import OpenCode
from runner.common.errors import InputError
from runner.common.spelling import suggest
from runner.records.directory import RunDirectory
from runner.records.receipt import read_receipt

_DEFAULT_TIMEOUT = 900.0
_AGENTS: dict[str, type[Agent]] = {
    "claude": Claude,
    "codex": Codex,
    "opencode": OpenCode,
    "gemini": Gemini,
    "mini": Mini,
}
_OTHER_NAMES = {"claude-code": "claude", "gemini-cli": "gemini", "mini-swe-agent": "mini"}
_QUOTED = re.compile(r"""'[^']*'|"(?:[^"\\]|\\.)*"|\\.""", re.DOTALL)
_SHELL_HINT = "No shell reads the command. For pipes or variables, write sh -c '...'."


def _from_here(written: str) -> str:
    return os.path.abspath(os.path.expanduser(written))


def agent_for(
    spec: str, extra: Sequence[str] = (), timeout: float | None = None, whole_path: Callable[[str], str] = _from_here
) -> Agent:
    """Raise InputError if the program is missing. The agent starts elsewhere, so each file needs its `whole_path`."""

    def is_file(word: str) -> bool:
        return ("." in word or os.sep in word) and os.path.isfile(whole_path(word))

    def placed(word: str) -> str:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        return flag + equals + whole_path(value) if is_file(value) else word

    if timeout is not None and not 0 < timeout < math.inf:
        raise InputError(f"the agent's timeout cannot be {timeout:g}", hint="Give a number of seconds above 0.")
    words = [spec, *extra] if is_file(spec) else [*_split(spec), *extra]  # a path may have spaces
    first, base = words[0], os.path.basename(words[0])
    name = _OTHER_NAMES.get(base.lower(), base.lower())
    kind = _AGENTS.get(name)
    program = shutil.which(first) if first == base else None
    if not program and is_file(first):
        program = shutil.which(whole_path(first))
    if not program and kind and first == base:
        program = shutil.which(name)
    if not program:
        if kind:
            hint = f"Install it with `{kind.install}`, or give its path."
        else:
            hint = _SHELL_HINT if "=" in first else f"{suggest(first, _AGENTS)} Or give an executable's path."
        raise InputError(f"cannot find the program {first!r}", source="--agent", hint=hint)
    arguments = list(map(placed, words[1:]))
    return (kind or Command)(
        name if kind else base, os.path.abspath(program), arguments, shlex.join(words), timeout or _DEFAULT_TIMEOUT
    )


def installed_agent(earlier: RunDirectory | None) -> str:
    """The one that made an earlier draft, or else the first that is on PATH."""
    agent = earlier and read_receipt(earlier).agent
    for name in (agent and agent.name, *_AGENTS):
        if name in _AGENTS and shutil.which(name):
            return name
    hint = f"Install one, as with `{Claude.install}`, or give --agent its path. --patch and -c need none."
    raise InputError(f"no agent is installed: there is no {', '.join(_AGENTS)} on PATH", hint=hint)


def _split(spec: str) -> list[str]:
    try:
        words = shlex.split(spec)
    except ValueError as error:
        raise InputError(str(error).lower(), source="--agent", hint="Quote it as for a shell.") from None
    if not words or not words[0]:
        raise InputError("it is empty", source="--agent", hint=f"Give {', '.join(_AGENTS)}, or a command.")
    if operator := re.search(r"[|&;<>]+", _QUOTED.sub("", spec)):
        raise InputError(f"it holds the shell operator {operator[0]}", source="--agent", hint=_SHELL_HINT)
    return words
