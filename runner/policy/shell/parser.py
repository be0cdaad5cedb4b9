"""tree-sitter, rationed.

On some broken input its scanner rereads the rest of the text at each token, which takes minutes. On some, its error
recovery takes memory by the square of the number of tokens: a gigabyte for 8 KB. So a long text is fed in pieces, and
ends early once either ration is spent. Counting, unlike a timer, gives the same decision on every machine.
"""

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from runner.policy.shell.model import UnreadableError, excerpt

MAX_PARSED = 128 << 10  # bytes
MAX_TOKENS = 2000

_LANGUAGE = Language(tree_sitter_bash.language())
_SHORT = 1024  # a text that cannot cost much, whatever it holds
_PIECE = 64
_MAX_READS = 6 * MAX_PARSED // _PIECE
# To bash any byte above ASCII is part of a word, and tree-sitter crashes if its input ends inside a character.
_TO_ASCII = bytes(range(128)) + b"_" * 128


class RationedParser:
    """The rations cover every parse for one command."""

    def __init__(self) -> None:
        self._bytes = self._reads = self._tokens = 0

    def parse(self, text: bytes) -> Node:
        """The root of a tree that has no error in it. Take offsets from its nodes, not text."""
        self._bytes += len(text) + 16
        if self._bytes > MAX_PARSED:
            raise UnreadableError(f"it is over {MAX_PARSED >> 10} KiB, not counting here-documents")
        plain = text.translate(_TO_ASCII)
        root = Parser(_LANGUAGE).parse(plain).root_node if len(text) <= _SHORT else self._parse_long(plain)
        if root.has_error:
            while faulty := next((child for child in root.children if child.has_error), None):
                root = faulty
            near = text[root.start_byte :].strip() or text[-40:].strip()
            raise UnreadableError(f"it does not parse near {excerpt(near)}")
        return root

    @property
    def _spent(self) -> bool:
        return self._reads > _MAX_READS or self._tokens > MAX_TOKENS

    def _parse_long(self, text: bytes) -> Node:
        def read(offset: int, point: object) -> bytes:
            self._reads += 1
            return b"" if self._spent else text[offset : offset + _PIECE]

        def count(kind: object, message: str) -> None:
            self._tokens += message.startswith("lexed_lookahead")

        parser = Parser(_LANGUAGE)
        parser.logger = count
        root = parser.parse(read).root_node
        if self._spent:
            raise UnreadableError("it is too intricate to parse")
        return root
