"""The one error that users are meant to read, and help for spelling mistakes."""

import difflib
from collections.abc import Iterable


class BdqnError(Exception):
    """A problem that the user can mend. The message names the cause and the mend."""


class InterruptedRunError(BdqnError):
    """A signal ended the run, after it had saved what it could."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`; empty if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(by_lower[match] for match in near)}?" if near else ""
