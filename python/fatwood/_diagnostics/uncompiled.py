"""How either front end gives up on a call: each such call is counted by its reason, and can be explained."""

import warnings

from fatwood._diagnostics import journal
from fatwood._diagnostics.stats import totals


def describe(title: str, reason: str, line: str) -> str:
    """The reason follows the word "it"."""
    return f"{title}: it {reason}, at {line}"


def count(title: str, reason: str, line: str) -> None:
    message = describe(title, reason, line)
    event = journal.Event(journal.Kind.BREAK, title, f"it {reason}", line)
    journal.note(event, is_new=message not in totals.uncompiled)
    totals.uncompiled[message] += 1


class Warner:
    """Warns of each subject once. The totals have the rest."""

    def __init__(self, heading: str) -> None:
        self._heading = heading
        self._subjects: set[object] = set()

    def warn(self, subject: object, message: str) -> None:
        if subject not in self._subjects:
            self._subjects.add(subject)
            warnings.warn(f"{self._heading} {message}", RuntimeWarning, stacklevel=3)
