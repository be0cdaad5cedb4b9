"""Builtins that set variables, or treat their arguments as code."""

import re
from itertools import pairwise

from runner.policy.shell.model import UnreadableError, Variable, Word, excerpt

# Each runs text as code, evaluates arithmetic (where `a[$(command)]` runs), or changes what later words mean.
_OPAQUE = frozenset(
    """eval trap alias enable hash shopt let declare typeset local readonly mapfile readarray getopts fc bind
    complete compgen history jobs""".split()  # noqa: SIM905
)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SET_OPTION = re.compile(r"[-+][efuvx]*o?|pipefail|errexit|nounset|xtrace")
_EVALUATING_TESTS = ("-v", "-R", "-eq", "-ne", "-lt", "-le", "-gt", "-ge")


def variables_set(words: tuple[Word, ...]) -> list[Variable]:
    """The variables that the command sets. Raise UnreadableError for a builtin whose effect is unclear."""
    name, arguments = words[0].known, words[1:]
    if name in ("export", "unset", "read"):
        flags = {"export": (), "unset": ("-v",), "read": ("-r",)}[name]
        return [Variable(_name(word, name), name == "export") for word in arguments if word.value not in flags]
    if not _is_plain(name, arguments):
        raise UnreadableError(f"{excerpt(' '.join(word.source for word in words))} can run code or change the shell")
    return []


def _name(word: Word, builtin: str) -> str:
    name, equals, _ = word.known.partition("=")
    whole = word.complete or (equals and builtin == "export" and (word.single or word.source.startswith(name + "=")))
    if not whole or not _NAME.fullmatch(name):
        raise UnreadableError(f"{excerpt(word.source)} after {builtin} is not a plain variable's name")
    return name


def _is_plain(name: str, arguments: tuple[Word, ...]) -> bool:
    if name == "printf":  # `-v` assigns
        return not arguments or arguments[0].value == "--" or not _may_be_option(arguments[0])
    if name == "wait":  # so does `-p`
        return all(
            w.value == "-n" or w.source in ("$!", '"$!"') or (w.complete and w.known.isdigit()) for w in arguments
        )
    if name == "jobs":
        return all(word.value in ("-l", "-p") for word in arguments)
    if name == "set":
        return all(word.complete and _SET_OPTION.fullmatch(word.known) for word in arguments)
    if name == "[[":
        return not any(word.value in _EVALUATING_TESTS for word in arguments)
    if name in ("test", "["):  # `-v` evaluates a subscript in the next word, and an expansion can supply either
        return all(word.single or word.source in ("$?", "$#") for word in arguments) and not any(
            (word.value == "-v" or (not word.complete and _may_be_option(word)))
            and (not following.complete or "[" in following.known)
            for word, following in pairwise(arguments)
        )
    return name not in _OPAQUE


def _may_be_option(word: Word) -> bool:
    return word.known.startswith("-") or (not word.complete and not word.known)
