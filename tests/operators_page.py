"""Prints docs/operators.md."""

import collections
import textwrap

from fatwood import _core, _pytorch

COMPLEX = "complex:"

INTRODUCTION = """\
# Operators

`make docs` generates this page. Names are those of `torch.ops.aten`, and an in-place form shares the lowering
of its pure form. Every view operator is native too, since a view is only sizes and strides.

An operator that is listed here may still fall back for some arguments, such as a mask as an index. With
`fallback=False` the error gives the reason.
"""


def paragraph(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 110, break_on_hyphens=False)


def native_section():
    overloads = collections.defaultdict(list)
    for name in _core.operators().split():
        if not name.startswith(COMPLEX):
            overloads[name.rpartition(".")[0]].append(name)
    count = sum(map(len, overloads.values()))
    return f"## Native\n\n{len(overloads)} operators, in {count} overloads.\n\n{paragraph(overloads)}\n"


REST = """\
## Complex numbers

A tensor of `complex64` or `complex128` is compiled as a real one with a last dimension of two. Its views are
native, and so are these operators and their gradients. They fuse with real ones, and can be exported. On the
CPU, ATen's kernel is quicker for a result of more than 16,384 complex numbers, and is used if fallback is
allowed. That does not hold for `abs`, `angle`, `exp`, `polar` and `sgn`, nor on x86-64 for sums and products
of `complex64` in dense rows of 16 or more.

{complex}

The FFTs, and so `torch.stft`, are steps of the library, which are counted in `library_calls`. One whose
lengths are fixed and at most 32 is a matmul in an export, with `fallback=False`, and on the CPU if its batch
is small. Longer ones cannot be exported. As between libraries of FFTs, an infinite element may then give NaN
in place of an infinity or a zero.

Each complex input of a graph is copied once, and in training so is each output. In a graph that writes to a
complex input or through a conjugate, or gives a complex view of an input or of another result, complex
operators fall back.

## Recurrent layers

Under `fatwood.compile` and in an export, one plan runs `nn.LSTM`, `nn.GRU` or `nn.RNN` at any length and
batch size, forward and backward. The routine `recur` loops over time with one matmul a step, and
`recur_gradient` loops back. All else is ordinary operators over the whole sequence.

- The loop is in float32, also for the half types, and uses TF32 only where matmuls may.
- On a GPU, dropout between layers draws as `torch.dropout` does, and not as cuDNN does.
- With float64, `proj_size` or autocast, or in a checkpoint, a layer is PyTorch's own operators, and has a
  recording for each length or runs as Python. So does a `PackedSequence`.

## Decomposed

Other operators in PyTorch's table of Core ATen decompositions are rewritten into native ones while the graph
is traced, and so are these:

{rare}

## ATen's

All else is a step that calls ATen. Of Core ATen that leaves `nonzero` and `_local_scalar_dense`, whose
results the host must wait for, and `resize_`, which tracing rewrites.
"""


def page():
    rare = paragraph(_pytorch.RARE_OPERATORS.split())
    names = {name.rpartition(".")[0] for name in _core.operators().split() if name.startswith(COMPLEX)}
    of_pairs = paragraph(name.removeprefix(COMPLEX) for name in names if "_fft_" not in name)
    return "\n".join([INTRODUCTION, native_section(), REST.format(rare=rare, complex=of_pairs)])


if __name__ == "__main__":
    print(page(), end="")
