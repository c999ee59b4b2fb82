"""The table of lowerings against PyTorch's operators, and against its page."""

from pathlib import Path

import bitsandbytes  # noqa: F401  It defines its operators.
import torch
import transformers.integrations.moe  # noqa: F401  So does this,

from fatwood import _core, _pytorch
from fatwood._bridge import flex, linear_scan, recurrent, unpacking  # noqa: F401  these,
from fatwood._generation import filters  # noqa: F401  this,
from fatwood._pytorch import exported  # noqa: F401  and this.
from fatwood._run.compiler import decompositions
from operators_page import page


def core_leftovers():
    """The operators of Core ATen that are not lowered, decomposed or views."""
    lowered = set(_core.operators().split())
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        target = (
            getattr(getattr(torch.ops.aten, name), overload or "default") if namespace == "aten" else None
        )
        if target and torch.Tag.core in target.tags and overload != "out":
            is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(
                qualified, "CompositeImplicitAutograd"
            )
            is_covered = str(target).removeprefix("aten.") in lowered or target in decompositions()
            if not (is_composite or is_covered or _pytorch.describe_operator(target).is_view):
                yield name


def test_core_aten_is_covered_but_for_what_the_page_names():
    assert set(core_leftovers()) <= {"_fft_c2r", "_fft_r2c", "nonzero", "_local_scalar_dense", "resize_"}


def test_every_lowering_is_of_a_real_overload_and_is_listed_once():
    names = _core.operators().split()
    assert len(names) == len(set(names))
    for *library, name, overload in (each.removeprefix("complex:").split(".") for each in names):
        namespace = getattr(torch.ops, library[0] if library else "aten")
        packets = [getattr(namespace, form, None) for form in (name, f"{name}_")]
        assert any(packet and overload in packet.overloads() for packet in packets), (name, overload)


def test_the_page_is_current():
    assert (Path(__file__).parents[1] / "docs/operators.md").read_text() == page()
