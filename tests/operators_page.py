"""Prints docs/operators.md."""

import collections
import textwrap

from fatwood import _core, _pytorch

INTRODUCTION = """\
# Operators

`make docs` generates this page. Names are those of `torch.ops.aten`, and an in-place form shares the lowering
of its pure form. Every view operator is native too, since a view is only sizes and strides.

An operator that is listed here may still fall back for some arguments, such as a complex tensor or a mask as
an index. With `fallback=False` the error gives the reason.
"""


def paragraph(names):
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 110, break_on_hyphens=False)


def native_section():
    overloads = collections.defaultdict(list)
    for name in _core.operators().split():
        overloads[name.rpartition(".")[0]].append(name)
    count = sum(map(len, overloads.values()))
    return f"## Native\n\n{len(overloads)} operators, in {count} overloads.\n\n{paragraph(overloads)}\n"


REST = """\
## Decomposed

Other operators in PyTorch's table of Core ATen decompositions are rewritten into native ones while the graph
is traced, and so are these:

{rare}

## ATen's

All else is a step that calls ATen. Of Core ATen that leaves the FFTs, `nonzero` and `_local_scalar_dense`,
whose results the host must wait for, and `resize_`, which tracing rewrites.
"""


def page():
    rare = paragraph(_pytorch.RARE_OPERATORS.split())
    return "\n".join([INTRODUCTION, native_section(), REST.format(rare=rare)])


if __name__ == "__main__":
    print(page(), end="")
