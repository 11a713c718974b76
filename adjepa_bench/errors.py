"""Errors that the command line prints without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class UsageError(ValueError):
    """An argument or an input file is invalid. The command line exits with status 2."""


class ModelError(RuntimeError):
    """A model violates the `WorldModel` interface. Its cell fails."""


class CellsFailed(RuntimeError):
    """Raised at the end of a sweep in which at least one cell failed.

    Attributes:
        failures: One message for each failed cell.
        results: The results of the requested cells that succeeded.
    """

    def __init__(self, failures: list[str], results: list[Any]):
        super().__init__("\n".join(failures))
        self.failures, self.results = failures, results


def make_unknown_name_error(
    kind: str, name: object, known: Iterable[str], hint: str = ""
) -> UsageError:
    """Return an error that suggests the closest of `known`, else gives `hint` or lists them."""
    by_lowercase = {choice.lower(): choice for choice in known}
    closest = difflib.get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    if closest:
        return UsageError(f"unknown {kind} {name!r}. Did you mean {by_lowercase[closest[0]]!r}?")
    hint = hint or f"Choose from: {', '.join(by_lowercase.values()) or 'none'}."
    return UsageError(f"unknown {kind} {name!r}. {hint}")
