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


@on_each_device
def test_tensors_that_are_made_of_sizes(device):
    def describe(x):
        height, width = x.shape
        sizes = torch.as_tensor([(height, width), (height // 2, 3)], device=device)
        centres = torch.linspace(0.5, width - 0.5, width, device=device)
        return sizes, torch.tensor([width], dtype=torch.float32), x + centres, torch.linspace(-1, 2, height)

    sizes = (4, 6), (8, 11), (7, 4), (12, 90)
    stats = check(describe, [(torch.randn(size, device=device),) for size in sizes])
    assert (stats.recordings, stats.runs) == (2, 2)


def test_a_branch_on_a_tensor_of_sizes_is_checked():
    compiled = fatwood.compile(lambda x: x + 1 if torch.tensor([x.shape[0], 2]).sum() > 8 else x - 1)
    assert [int(compiled(torch.zeros(n))[0]) for n in (3, 4, 5, 9, 10, 6)] == [-1, -1, -1, 1, 1, -1]
