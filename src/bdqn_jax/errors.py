"""The one error that users are meant to read, and help for spelling mistakes."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator


class BdqnError(Exception):
    """A problem that the user can mend. The message names the cause and the mend."""


class InterruptedRunError(BdqnError):
    """A signal ended the run, after it had saved what it could. `run` is the result so far."""

    def __init__(self, message: str, signal_number: int, run: object) -> None:
        super().__init__(message)
        self.signal_number, self.run = signal_number, run


class FaultError(BdqnError):
    """A seed diverged, or met a value that it cannot learn from. A sweep's other cells go on."""


class NoEffectError(BdqnError):
    """The `setting` was given, and would change nothing."""

    def __init__(self, message: str, setting: str) -> None:
        super().__init__(message)
        self.setting = setting


class LostProcessError(BdqnError):
    """Another process of the run has died."""


@contextlib.contextmanager
def file_errors(action: str) -> Iterator[None]:
    """Report the operating system's refusal as "Cannot <action>: <its reason>"."""
    try:
        yield
    except OSError as error:
        mend = (
            "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
        )
        raise BdqnError(
            f"Cannot {action}: {error.strerror or error}. {mend}, and try again."
        ) from error


@contextlib.contextmanager
def blamed(env: str) -> Iterator[None]:
    """Report an exception inside an environment as that environment's."""
    try:
        yield
    except BdqnError:
        raise
    except Exception as error:
        raise BdqnError(f"The environment {env} raised {type(error).__name__}: {error}") from error


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`; empty if none is near."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(name.lower(), by_lower, n=3)
    return f" Did you mean {' or '.join(by_lower[match] for match in near)}?" if near else ""
