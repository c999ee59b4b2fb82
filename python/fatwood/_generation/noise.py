"""The random numbers of sampling.

`torch.multinomial` divides the probabilities by exponential noise and takes the largest. A loop has PyTorch's
generator fill one tensor with that noise before each step, so its tokens and the generator end as in eager.
"""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator

import torch

from fatwood._pytorch.eager import generator_of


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


def position_of(device: torch.device) -> bytes:
    """Where the device's generator stands. Any draw changes it, and so does a new seed."""
    return generator_of(device).get_state().numpy().tobytes()


class Noise:
    def __init__(self, shape: torch.Size, device: torch.device) -> None:
        self.tensor = torch.empty(shape, dtype=torch.float32, device=device)
        self._generator = generator_of(device)
        self._first_state = self._generator.get_state()
        self._start = self._generator.get_offset() if device.type == "cuda" else 0

    @functools.cached_property
    def _stride(self) -> int:
        """How far one draw moves a GPU's generator."""
        private = torch.Generator(self.tensor.device)
        torch.empty_like(self.tensor).exponential_(generator=private)
        return private.get_offset()

    def take_back_last(self, draws: int) -> None:
        """On a GPU, after this many. If anything else has drawn meanwhile, its numbers must not recur."""
        if self._start + draws * self._stride == self._generator.get_offset():
            self._generator.set_offset(self._start + (draws - 1) * self._stride)

    def take_back_unused(self, used: int) -> None:
        """A step that has raised had its noise drawn beforehand. That stays if anything else has drawn."""
        private, scratch = torch.Generator(self.tensor.device), torch.empty_like(self.tensor)
        private.set_state(self._first_state)
        for _ in range(used):
            scratch.exponential_(generator=private)
        wanted = private.get_state()
        scratch.exponential_(generator=private)
        if torch.equal(private.get_state(), self._generator.get_state()):
            self._generator.set_state(wanted)

    @contextlib.contextmanager
    def before_last(self, draws: int) -> Iterator[None]:
        """Within it the last draw is taken back. It stays so only if something else takes its numbers."""
        ahead = self._generator.get_state()
        self.take_back_last(draws)
        position = position_of(self.tensor.device)
        try:
            yield
        finally:
            if position == position_of(self.tensor.device):
                self._generator.set_state(ahead)
