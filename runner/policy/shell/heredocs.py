"""Here-documents, cut out before parsing.

tree-sitter misses backticks in their bodies, ends them on other lines than bash does, and takes quadratic time on
long ones. So each `<<END` becomes `< END`, and its body is set aside. A cut is only a guess, since the `<<` may be
inside quotes: the tokeniser confirms each one.
"""

import re
from collections.abc import Container
from typing import NamedTuple

from runner.policy.shell.model import UnreadableError

MAX_HEREDOCS = 256

_OPENING = re.compile(
    rb"""<<(?<!<<<)(-?)[ \t]*(?:'([^'\n]{1,200})'|"([\w. -]{1,200})"|\\([\w.-]{1,200})|(\w[\w.-]{0,200}))"""
    rb"(?=[ \t\n;&|<>)])"
)


class Heredoc(NamedTuple):
    origin: int  # of its `<<`, in the original text
    newline: int  # after which its body stood, in the cut text
    expanded: bytes  # its body, if the shell expands it


def cut_heredocs(source: bytes, skip: Container[int]) -> tuple[bytes, dict[int, Heredoc]]:
    """The text without bodies, and each here-document by its operator's place in that text."""
    kept = bytearray()
    found: dict[int, Heredoc] = {}
    at = tried = 0
    while first := _OPENING.search(source, at):
        newline = source.find(b"\n", first.end())
        if newline < 0:
            break
        shift = len(kept) - at
        kept += source[at : newline + 1]
        at = newline + 1
        for opening in _OPENING.finditer(source, first.start(), newline + 1):
            tried += 1
            if tried > MAX_HEREDOCS:
                raise UnreadableError(f"it has over {MAX_HEREDOCS} here-documents")
            if opening.start() not in skip and (body := _body(source, at, opening)):
                expanded, at = body
                operator = opening.start() + shift
                kept[operator + 1 : opening.end(1) + shift] = b" " * (1 + len(opening[1]))
                found[operator] = Heredoc(opening.start(), newline + shift, expanded)
    return bytes(kept) + source[at:], found


def _body(source: bytes, start: int, opening: re.Match[bytes]) -> tuple[bytes, int] | None:
    """What the shell expands of the body at `start`, and where the script resumes. None if it never ends."""
    delimiter = re.escape(next(filter(None, opening.groups()[1:])))
    # Inside `$( )`, bash also ends the body at a line that starts with the delimiter and holds a parenthesis.
    ending = re.compile(rb"\n" + (rb"\t*" if opening[1] else b"") + delimiter + rb"(?:\n|\Z|([^\n)]*\)))")
    end = ending.search(source, start - 1)
    if not end or end[1]:
        return None
    if not opening[5]:
        return b"", end.end()
    body = source[start : end.start() + 1]
    if b"\\\n" in body:
        body = body.replace(b"\\\\", b"__")
        joined = body.replace(b"\\\n", b"")
        if opening[1] or body.endswith(b"\\\n") or ending.search(b"\n" + joined) or re.search(rb"\$\(|`", joined):
            raise UnreadableError("a line of a here-document is continued with a backslash; quote its delimiter")
        body = joined
    return body, end.end()
