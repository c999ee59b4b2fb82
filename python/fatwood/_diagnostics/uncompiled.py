"""How either front end gives up on a call: each such call is counted by its reason, and can be explained."""

import warnings

from fatwood import _core
from fatwood._diagnostics import journal
from fatwood._diagnostics.stats import totals


def describe(title: str, reason: str, line: str) -> str:
    """The reason follows the word "it"."""
    return f"{title}: it {reason}, at {line}"


def count(title: str, reason: str, line: str) -> None:
    _count(totals.uncompiled, journal.Kind.BREAK, title, reason, line)


def count_in_parts(title: str, reason: str, line: str) -> None:
    _count(totals.in_parts, journal.Kind.PARTS, title, reason, line)


def _count(counts: dict[str, int], kind: journal.Kind, title: str, reason: str, line: str) -> None:
    message = describe(title, reason, line)
    journal.note(journal.Event(kind, title, f"it {reason}", line), is_new=message not in counts)
    counts[message] += 1


def failure_of(error: Exception) -> str:
    """The reason for an error of the compiler's."""
    where = " on this machine" * isinstance(error, _core.UnavailableError)
    return f"cannot be compiled{where} ({error})"


class Warner:
    """Warns of each subject once. The totals have the rest."""

    def __init__(self, heading: str) -> None:
        self._heading = heading
        self._subjects: set[object] = set()

    def warn(self, subject: object, message: str) -> None:
        if subject not in self._subjects:
            self._subjects.add(subject)
            warnings.warn(f"{self._heading} {message}", RuntimeWarning, stacklevel=3)
