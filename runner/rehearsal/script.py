"""A draft that is fixed beforehand: a patch, a file of steps, and commands."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from runner.bundle.patches import apply_patch, patch_paths
from runner.model.documents import Document
from runner.model.errors import InputError
from runner.model.spelling import suggest
from runner.rehearsal.agent import plain_prompt
from runner.rehearsal.calls import Call
from runner.rehearsal.inputs import Inputs

if TYPE_CHECKING:
    from runner.rehearsal.lifecycle import Run

_EXAMPLE = 'Write one object a line, such as {"name": "Bash", "args": {"command": "ls"}}.'


class Script:
    mode = "script"

    def __init__(self, calls: Sequence[Call], *, keep_going: bool = False) -> None:
        self._calls, self._keep_going = calls, keep_going

    @classmethod
    def of(cls, patch: Document | None, steps: Document | None, commands: Sequence[str], keep_going: bool) -> "Script":
        calls = [Call.of_patch(patch)] if patch else []
        calls += read_steps(steps) if steps else ()
        calls += (Call.of("Bash", {"command": command}) for command in commands)
        return cls(calls, keep_going=keep_going)

    def prepare(self, inputs: Inputs) -> bytes:
        """A patch that comes first can be tried on the base now. One that will be denied is left to be recorded."""
        if inputs.starts_at_base and self._calls and (patch := self._calls[0].patch):
            patch_paths(patch)
            if inputs.referee.decide(self._calls[0], 1).allowed:
                apply_patch(patch, inputs.base.get)
        shown = (call.args.get("command") or f"{call.name} {json.dumps(call.args)}" for call in self._calls)
        return plain_prompt(inputs, textwrap.indent("\n".join(shown), "    "))

    def draft(self, run: "Run") -> None:
        for call in self._calls:
            if not run.call(call).ok and not self._keep_going:
                run.stopped_early = True
                return


def read_steps(document: Document) -> Iterator[Call]:
    for number, value in document.parse_lines():
        try:
            if not isinstance(value, dict):
                raise InputError("a step must be an object", hint=_EXAMPLE)
            for key in value.keys() - {"name", "args"}:
                raise InputError(f"unknown key {key!r}", hint=f"{suggest(key, ('name', 'args'))} {_EXAMPLE}")
            if "name" not in value:
                raise InputError("the step has no 'name'", hint=_EXAMPLE)
            yield Call.of(value["name"], value.get("args", {}))
        except InputError as error:
            raise InputError(error.message, hint=error.hint, source=document.name, line=number) from None
