"""Why a call cannot be replayed."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Refusal:
    reason: str  # It follows the word "it".
    line: str
    is_transient: bool = False  # Only a first call may do this, so a later one is worth recording too.

    def __str__(self) -> str:
        return f"it {self.reason}, at {self.line}"


class Refuse(Protocol):
    """Notes a refusal. It returns, since the user's call must go on, unless in a rehearsal."""

    def __call__(self, reason: str, *, is_transient: bool = False) -> None: ...


class UnreplayableError(Exception):
    """A refusal that is raised, since the user's call has already ended."""

    def __init__(self, reason: str, *, is_transient: bool = False, line: str | None = None) -> None:
        super().__init__(reason)
        self.is_transient, self.line = is_transient, line


class Miss(BaseException):
    """A guard inside a plan has failed. Nothing has been changed."""
