"""Words in messages: plurals, short lists, and the remedy for a misspelt name."""

from collections.abc import Collection, Iterable


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Collection[str], most: int = 5) -> str:
    """A few of `names`, for a one-line message."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(sorted(names)[:most]) + more


def suggest(written: str, known: Iterable[str]) -> str:
    import difflib

    by_lower = {name.lower(): name for name in known}
    nearest = difflib.get_close_matches(written.lower(), by_lower, n=1)
    return f"Did you mean '{by_lower[nearest[0]]}'?" if nearest else f"Use one of: {', '.join(by_lower.values())}."
