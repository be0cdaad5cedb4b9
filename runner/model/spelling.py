"""The remedy for a misspelt name."""

from collections.abc import Iterable


def suggest(written: str, known: Iterable[str]) -> str:
    import difflib

    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(written.lower(), by_lower, n=1)
    return f"Did you mean '{by_lower[nearest[0]]}'?" if nearest else f"Use one of: {', '.join(by_lower.values())}."
