"""Whether JSON or YAML text is within the limits, found out before any of it is built."""

import itertools
import re
from collections.abc import Iterable

import yaml

MAX_BYTES = 16 << 20
MAX_DEPTH = 64
MAX_NODES = 500_000


def json_fits(text: str) -> bool:
    """The text need not be valid."""
    if len(text) <= MAX_NODES and text.count("[") + text.count("{") <= MAX_DEPTH:
        return True
    pieces = text.replace("\\\\", "").replace('\\"', "").split('"', 2 * MAX_NODES + 1)
    bare = "".join(pieces[::2])
    if len(pieces) > 2 * MAX_NODES + 1 or sum(map(bare.count, ",:[{")) > MAX_NODES:
        return False
    depths = itertools.accumulate(1 if found[0] in "[{" else -1 for found in re.finditer(r"[][{}]", bare))
    return next((depth for depth in depths if not 0 <= depth <= MAX_DEPTH), 0) <= MAX_DEPTH


def yaml_excess(events: Iterable[yaml.Event]) -> int | None:
    """The line at which it goes over a limit, if it does. An alias counts as all that it stands for."""
    nodes = characters = 0
    anchored: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    for event in events:
        if isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            nodes, characters = nodes + 1, characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            more_nodes, more_characters = anchored.get(event.anchor, (1, 0))
            nodes, characters = nodes + more_nodes, characters + more_characters
        elif isinstance(event, yaml.CollectionStartEvent):
            anchored[event.anchor] = MAX_NODES, 0  # what holds itself has no end
            opened.append((event.anchor, nodes, characters))
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = opened.pop()
            anchored[anchor] = nodes - nodes_before, characters - characters_before
        if len(opened) > MAX_DEPTH or nodes > MAX_NODES or characters > MAX_BYTES:
            return event.start_mark.line + 1 if event.start_mark else 1
    return None
