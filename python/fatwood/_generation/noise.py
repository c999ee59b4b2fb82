"""The random numbers of sampling.

`torch.multinomial` divides the probabilities by exponential noise and takes the largest. A loop has PyTorch's
generator fill one tensor with that noise before each step, so its tokens and the generator end as in eager.
"""

import functools
import types
from collections.abc import Callable

import torch


@functools.cache
def follows_multinomial(device: torch.device, multinomial: Callable[..., torch.Tensor]) -> bool:
    """How PyTorch samples is no promise of its own, so this checks it, with private generators."""
    if not isinstance(multinomial, types.BuiltinFunctionType):
        return False
    theirs, ours = torch.Generator(device), torch.Generator(device)
    chances = torch.ones(16, 1000, dtype=torch.float32, device=device)
    expected = multinomial(chances, 1, generator=theirs)
    found = (chances / torch.empty_like(chances).exponential_(generator=ours)).argmax(1, keepdim=True)
    return torch.equal(found, expected) and torch.equal(ours.get_state(), theirs.get_state())


def position_of(device: torch.device) -> object:
    """Where the device's generator stands. Any draw changes it."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index].get_offset()
    return torch.get_rng_state().numpy().tobytes()


class Noise:
    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self.tensor = torch.empty(shape, dtype=torch.float32, device=device)
        self._generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        self._start = self._generator.get_offset() if self._generator else 0

    def take_back_last(self, draws: int) -> None:
        """On a GPU, after this many. If anything else has drawn meanwhile, its numbers must not recur."""
        assert self._generator
        private = torch.Generator(self.tensor.device)
        self.tensor.exponential_(generator=private)
        if self._generator.get_offset() == self._start + draws * private.get_offset():
            self._generator.set_offset(self._start + (draws - 1) * private.get_offset())
