"""Random programs as Python text.

Values are small whole numbers, which every type holds exactly, so a comparison or an index never hangs on a
rounding. What has been through a function such as `tanh` is inexact, and only meets smooth operators.
"""

import random
import re
import warnings
from dataclasses import dataclass, replace

import torch

LIMIT = 200
WORD = re.compile(r"(?<![.\w])[xydekt]\b")
FLOATS = ["float32"] * 4 + ["float64"]
DTYPES = [*FLOATS, "float16", "bfloat16", "int64", "int64", "int32", "int16", "int8", "uint8", "bool"]

# In a template, x and y are tensors, d and e are dimensions of x, k is a small number, and t is a type.
VIEWS = """
x.transpose(d, e) ; x.unsqueeze(d) ; x.select(d, -1) ; x.narrow(d, 1, x.shape[d] - 1) ; x.flatten()
x[..., ::2] ; x[1:] ; x[..., :-1] ; x[:0] ; x.reshape(-1, x.shape[d]) ; x.unflatten(d, (2, -1))
x.chunk(2, d)[1] ; x.squeeze() ; x.diagonal(0, d, e) ; x.unsqueeze(d).expand(k, *x.unsqueeze(d).shape)
x.unfold(d, 2, 1) ; x.detach() ; x.mT
"""
SMOOTH = """
x + y ; x * y ; x - k * y ; -x ; x.clone() ; x.contiguous() ; x.sum(d) ; x.sum((d, e), keepdim=True) ; x.sum()
x - x.sum(d, keepdim=True) ; x.cumsum(d) ; x.flip(d) ; x.roll(k, d) ; torch.cat([x, y], d)
torch.stack([x, y], d) ; torch.cat([x, x * k, x], d) ; F.pad(x, (k, -1), value=3)
F.pad(x, (1, 2), mode="reflect") ; x.tril(k - 2) ; x.repeat_interleave(k, d)
x.repeat(k, *[1] * (x.dim() - 1), 2) ; x @ y.to(x) ; x @ x.mT ; x + x.shape[d] ; x * k ; x.unsqueeze(-1) * y
x.index_select(d, ints(x, k + 2) % x.shape[d]) ; x[ints(x, 5) % x.shape[0] - 1]
x.slice_scatter(x.narrow(d, 0, 1) * 2, d, -1) ; x.index_add(d, ints(x, x.shape[d]) % 2, x)
"""
EXACT = """
x.abs() ; x.relu() ; x > y ; x == k ; torch.where(x > k, x, y) ; torch.maximum(x, y) ; x.clamp(-k, k)
x.sign() ; x // k ; x % k ; x.fmod(-k) ; x & y ; x ^ k ; ~x ; x.bitwise_left_shift(1)
x.bitwise_right_shift(k) ; x.logical_or(y) ; x.to(t) ; x.to(t) + y ; x.amax(d) ; x.amin((d, e), keepdim=True)
x.argmax(d) ; x.min(d).indices ; x.any(d) ; x.all() ; x.cummax(d).indices ; x.sort(dim=d, stable=True).indices
x.detach().topk(2, d).values ; x.masked_fill(y > 0, k) ; torch.full_like(x, k)
x.gather(d, x.long().abs() % x.shape[d]) ; x.scatter_add(d, x.long().abs() % x.shape[d], x)
x.scatter_reduce(d, x.long().abs() % x.shape[d], -x, "amax") ; x.flatten()[y.long() % x.numel()]
F.max_pool2d(x.float(), 2, 1, 1) ; F.conv1d(x.float(), x.float()[:2, :, :2], padding=1) ; x.square()
"""
INEXACT = """
x.tanh() ; x.sigmoid() ; x.sin() ; F.gelu(x) ; x.softmax(d) ; x.log_softmax(d) ; x / (k + 2) ; x.mean(d)
F.layer_norm(x, x.shape[-1:], eps=0.1) ; x.var(d, correction=0) ; x.logsumexp(d) ; F.avg_pool2d(x, 2, 1)
"""
WRITES = """
x.add_(y) ; x.mul_(-k) ; x.copy_(y) ; x.zero_() ; x.fill_(k) ; x.neg_() ; x.clamp_(-k, k)
x.masked_fill_(y > 0, k) ; x[1:].copy_(x[:-1] * 2) ; x.copy_(x.flip(d)) ; x.select(d, 0).sub_(k)
x[..., ::2].copy_(x[..., ::2] + y.sum().clamp(0, 9)) ; x.index_add_(d, ints(x, x.shape[d]) % 2, x * 1)
x.index_fill_(d, ints(x, 2) % x.shape[d], k)
x.index_put_((ints(x, 4) % x.shape[0] - 1,), x[0] * 1, accumulate=True) ; x.__setitem__(x > k, 0)
"""


def _templates(text):
    return [template.strip() for line in text.strip().splitlines() for template in line.split(";")]


KINDS = {"view": VIEWS, "smooth": SMOOTH, "exact": EXACT, "inexact": INEXACT, "write": WRITES}
KINDS = {kind: _templates(text) for kind, text in KINDS.items()}


def ints(like, count):
    return torch.arange(count, device=like.device) * 7 + 3


NAMES = {"torch": torch, "F": torch.nn.functional, "ints": ints}


@dataclass(frozen=True)
class Input:
    sizes: tuple  # None stands for the size that changes between calls.
    dtype: str
    layout: str  # "dense", "permuted", "gapped", "offset", or "alias" for a view of the input before it.


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple
    lines: tuple
    outputs: tuple
    has_gradients: bool

    def __str__(self):
        arguments = ", ".join(f"v{n}" for n in range(len(self.inputs)))
        body = "".join(f"    {line}\n" for line in self.lines)
        return f"def program({arguments}):\n{body}    return [{', '.join(self.outputs)}]\n"

    def function(self):
        names = dict(NAMES)
        exec(str(self), names)
        return names["program"]

    def arguments(self, device, length=5, draw=0):
        """The inputs, and the tensors that own their memory. Each draw has other values."""
        generator = torch.Generator().manual_seed(self.seed + (draw << 24))
        tensors, owners = [], []
        for given in self.inputs:
            if given.layout == "alias":
                tensors.append(tensors[-1].transpose(0, -1)[1:])
                continue
            sizes = [length if size is None else size for size in given.sizes]
            grown = {"permuted": sizes[::-1], "gapped": [*sizes, 2], "offset": [2, *sizes]}.get(
                given.layout, sizes
            )
            low = 0 if given.dtype in ("uint8", "bool") else -4
            owner = torch.randint(low, 5, grown, generator=generator).to(device, getattr(torch, given.dtype))
            owners.append(owner)
            if given.layout == "permuted":
                owner = owner.permute(*reversed(range(len(sizes))))
            tensor = (
                owner[..., 1] if given.layout == "gapped" else owner[1] if given.layout == "offset" else owner
            )
            tensors.append(tensor.detach().requires_grad_() if self.has_gradients else tensor)
        return tensors, owners

    def smaller(self):
        for n in range(len(self.outputs)):
            yield replace(self, outputs=self.outputs[:n] + self.outputs[n + 1 :])
        for n in reversed(range(len(self.lines))):
            yield replace(self, lines=self.lines[:n] + self.lines[n + 1 :])


def is_small(tensor):
    return (
        tensor.numel() <= 5000 and tensor.dim() <= 6 and bool((tensor.detach().double().abs() <= LIMIT).all())
    )


def _random_inputs(rng, *, has_gradients, has_aliases):
    sizes = tuple(
        rng.choice([1, 2, 3, 4, 6, 8, 9, 17, None, None]) for _ in range(rng.choice([0, 1, 2, 2, 3, 3, 4]))
    )
    inputs = []
    for _ in range(rng.randint(1, 3)):
        own = tuple(1 if rng.random() < 0.15 else size for size in sizes[rng.choice([0, 0, 0, 1]) :])
        layout = rng.choice(["dense", "dense", "permuted", "gapped", "offset"]) if own else "dense"
        inputs.append(Input(own, rng.choice(FLOATS if has_gradients else DTYPES), layout))
    if has_aliases and not has_gradients and inputs[-1].sizes and rng.random() < 0.2:
        inputs.append(replace(inputs[-1], layout="alias"))
    return tuple(inputs)


class _Writer:
    """Runs each line as it writes it, and keeps those that eager accepts."""

    def __init__(self, rng, program):
        self.rng = rng
        self.types = FLOATS if program.has_gradients else DTYPES
        self.values = {f"v{n}": tensor for n, tensor in enumerate(program.arguments("cpu")[0])}
        self.inexact = set()
        self.unwritable = set()  # PyTorch refuses to trace a write through a view that may overlap itself.
        self.lines = []

    def _memory(self, name):
        return self.values[name].untyped_storage().data_ptr()

    def _fill(self, template, x, y):
        rank = max(self.values[x].dim(), 1)
        d, e = self.rng.sample(range(rank), 2) if rank > 1 else (0, 0)
        words = {
            "x": x,
            "y": y,
            "d": d,
            "e": e,
            "k": self.rng.randint(1, 3),
            "t": f"torch.{self.rng.choice(self.types)}",
        }
        return WORD.sub(lambda match: str(words[match[0]]), template)

    def add_line(self):
        """Returns whether the values are still those that the kept lines give."""
        names = list(self.values)
        x, y = self.rng.choice([names[-1], self.rng.choice(names)]), self.rng.choice(names)
        kind = self.rng.choice(
            ["view", "view", "smooth", "smooth", "exact", "exact", "inexact", "write", "write"]
        )
        is_inexact = bool({self._memory(x), self._memory(y)} & self.inexact)
        is_single = all(self.values[name].dtype in (torch.float32, torch.float64) for name in (x, y))
        if (is_inexact and kind in ("exact", "write")) or (
            not is_single and (is_inexact or kind == "inexact")
        ):
            return True
        if kind == "write" and x in self.unwritable:
            return True
        # A write from its own memory has no defined result in eager.
        source = f"{y}.clone()" if kind == "write" and self._memory(x) == self._memory(y) else y
        text = self._fill(self.rng.choice(KINDS[kind]), x, source)
        try:
            result = eval(text, NAMES, self.values)
        except (RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            return kind != "write" or self.values[x].requires_grad
        if not is_small(self.values[x] if kind == "write" else result):
            return kind != "write"
        if kind != "write":
            name = f"v{len(names)}"
            self.values[name], text = result, f"{name} = {text}"
            if (
                "unfold" in text
                or "expand" in text
                or (
                    x in self.unwritable
                    and ("slice_scatter" in text or self._memory(name) == self._memory(x))
                )
            ):
                self.unwritable.add(name)
            if kind == "inexact" or (is_inexact and kind != "view"):
                self.inexact.add(self._memory(name))
        self.lines.append(text)
        return True


def random_program(seed, *, has_aliases=False):
    rng = random.Random(seed)
    has_gradients = rng.random() < 0.25
    program = Program(
        seed, _random_inputs(rng, has_gradients=has_gradients, has_aliases=has_aliases), (), (), has_gradients
    )
    writer = _Writer(rng, program)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(rng.randint(4, 24)):
            if not writer.add_line():
                break
    names = list(writer.values)
    return replace(
        program,
        lines=tuple(writer.lines),
        outputs=tuple({names[-1]: 0, **dict.fromkeys(rng.choices(names, k=3))}),
    )
