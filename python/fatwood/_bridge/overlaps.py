"""Which inputs share memory, as both front ends describe it to src/python/overlaps.c.

A plan is traced for inputs that overlap in one way, since that decides what a write to one does to the
others. So each call is checked against that description.
"""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Sharing:
    """No tensor may overlap a written one, unless they are of one group and lie at these bytes in it."""

    is_written: bool
    group: int
    is_grouped: bool = False
    place: int = 0


def overlapping(spans: Mapping[_Key, range]) -> list[dict[_Key, int]]:
    """The groups whose spans meet, if only through others.

    Each starts with its first member in memory, and tells how far each member lies from that one.
    """
    groups: list[dict[_Key, int]] = []
    start = end = 0
    for key in sorted((key for key in spans if spans[key]), key=lambda key: spans[key].start):
        if spans[key].start >= end:
            groups.append({})
            start = spans[key].start
        groups[-1][key] = spans[key].start - start
        end = max(end, spans[key].stop)
    return [group for group in groups if len(group) > 1]


def with_writes(groups: Iterable[dict[_Key, int]], written: Container[_Key]) -> list[dict[_Key, int]]:
    """Tensors that are only read may overlap as they like."""
    return [group for group in groups if any(key in written for key in group)]


def sharing_of(
    tensors: Iterable[_Key], groups: Iterable[dict[_Key, int]], written: Container[_Key]
) -> dict[_Key, Sharing]:
    sharing = {key: Sharing(key in written, n) for n, key in enumerate(tensors)}
    for group in with_writes(groups, written):
        number = sharing[next(iter(group))].group
        sharing |= {key: Sharing(True, number, is_grouped=True, place=place) for key, place in group.items()}
    return sharing
