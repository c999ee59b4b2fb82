"""Sizes that are equal only under a recording's guards, and operators that a symbolic size must not stop."""

import pytest
import torch

import fatwood
from support import on_each_device


def check(function, inputs):
    compiled = fatwood.compile(function, strict=True)
    for arguments in inputs:
        torch.testing.assert_close(compiled(*arguments), function(*arguments))
    stats = fatwood.stats()
    assert stats.fallback_reasons == {}
    return stats


@on_each_device
@pytest.mark.parametrize("lengths", [(3, 5, 6, 2), (11, 13, 21, 30)])
def test_a_sequence_that_is_padded_and_cut_into_chunks(lengths, device):
    def scan(x):
        length = x.shape[1]
        chunks = torch.nn.functional.pad(x, (0, (8 - length % 8) % 8)).reshape(2, -1, 8, 1)
        sums = chunks.cumsum(2)
        decay = (sums - sums.mT).masked_fill(torch.ones(8, 8, dtype=torch.bool, device=device).triu(1), 0)
        return (decay @ chunks * chunks).reshape(2, -1)[:, :length] + 1

    stats = check(scan, [(torch.randint(-3, 4, (2, n), device=device).float(),) for n in lengths])
    assert (stats.recordings, stats.runs) == (2, 2)


@on_each_device
def test_a_picture_that_is_cut_into_patches(device):
    layer = torch.nn.Linear(12, 5, device=device).requires_grad_(False)

    def embed(x):
        _, channels, height, width = x.shape
        patches = x.view(2, channels, height // 2, 2, width // 2, 2).permute(0, 2, 4, 1, 3, 5)
        return layer(patches.flatten(-3).flatten(1, 2))

    sizes = (4, 6), (8, 10), (6, 4), (12, 8)
    stats = check(embed, [(torch.randn(2, 3, *size, device=device),) for size in sizes])
    assert (stats.recordings, stats.runs) == (2, 2)


@on_each_device
@pytest.mark.parametrize("right", [False, True])
def test_a_search_in_a_sequence_of_any_length(right, device):
    values = torch.arange(-1, 12, device=device).repeat(2, 1)
    rows = [torch.randint(10, (2, n), device=device).sort().values for n in (3, 5, 2, 16, 17, 1000)]
    stats = check(lambda row: torch.searchsorted(row, values, right=right), [(row,) for row in rows])
    assert (stats.recordings, stats.runs) == (2, 4)
