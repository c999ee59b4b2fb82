"""What a user can do about an event. The first pattern that its cause matches decides.

A pattern is anchored where it can be, since a cause holds the user's own names. Advice that would change the
event's line is given only if that line is the user's.
"""

import itertools
import os
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

from fatwood._diagnostics.journal import Event, Kind
from fatwood._inspect.figures import LINE


class Edit(NamedTuple):
    """Advice that changes the line."""

    text: str


OTHER_FRONT_END = 'Try torch.compile(backend="fatwood"), which traces in another way.'
TOO_OFTEN = r"^it has been recorded \d+ times, and "
MODULES_DO_IT = "Nothing, if its modules do the work. To have it whole,"
ONE_STEP = "It is one step of the plan, and splits nothing."

REMEDIES: dict[Kind, dict[str, str | Edit]] = {
    Kind.FALLBACK: {
        r"": Edit(f"{ONE_STEP} If it is slow, look for other operators in docs/operators.md."),
    },
    Kind.BREAK: {
        r"^it cannot be compiled on this machine": "Run `fatwood doctor`.",
        r"^it (cannot be compiled|has a plan that raised)": (
            "If the same call works in eager, please report it with this message."
        ),
        r"^it (has inputs that overlap|writes to (inputs that overlap|memory that))|inputs.* overlap": (
            "Pass tensors that share no memory, or clone the one that is written to."
        ),
        r"tracing (rounds|took)|mistraces|this PyTorch misses|Dynamo would repeat": "Try fatwood.compile.",
        r"^it (has a custom autograd.Function whose|has a gradient with a term|gives a tensor other)": (
            "Try fatwood.compile."
        ),
        r"^Dynamo": Edit("Move this line out of the compiled function, or try fatwood.compile."),
        TOO_OFTEN
        + "the layout": "Pad the tensor to a few sizes, and keep to one type and to contiguous memory.",
        TOO_OFTEN + "the number": "Keep that number in a tensor, or to a few values.",
        TOO_OFTEN + "the setting": "Call it under fewer combinations of modes and settings.",
        TOO_OFTEN + "a size or a value": Edit(
            "Each outcome of a branch on a size or a tensor's value has a recording. Choose with torch.where."
        ),
        TOO_OFTEN: "Pass the same object at each call, or only the tensors and numbers in it.",
        r"^it has its loop in Python": "The model is still compiled. See docs/generation.md for the loop.",
        r"^it is repeated from Python": "Nothing: each step is still a plan.",
        r"^it (prints|logs a message)": Edit(
            "Return the value, and print or log it outside the compiled function."
        ),
        r"^it takes a lock": Edit("Take the lock around the call of the compiled function."),
        r"^it is (called from a debugger|being recorded by another)": "Nothing: a later call is recorded.",
        r"^it (calls (_random|numpy\.random)|draws random numbers outside)": Edit(
            "Draw the numbers with PyTorch, or outside the compiled function."
        ),
        r"^it (runs a backward pass|uses `\.grad`)": "Compile up to the loss, and call backward outside.",
        r"^it assigns to `\.data`": Edit("Write with `copy_` under `torch.no_grad()`."),
        r"^it (reads (a|the) values? |takes the memory or the values|makes a list of more)": Edit(
            "Compute with the tensor itself, and choose with torch.where. Or read it outside the function."
        ),
        r"^it makes a tensor of a list that holds tensors": Edit("Use torch.stack."),
        r"^it changes the length of the list": Edit(
            "Only append to it here, and read it outside the function."
        ),
        r"^it (changes |keeps a tensor|makes a .* that outlives)": Edit(
            "Return plain tensors, and store them outside the compiled function."
        ),
        r"^it calls into torch\.distributed": "Compile the model, and leave collectives outside.",
        r"^it (is called under|is differentiated twice)": "Nothing, or call the uncompiled function here.",
        r"^it .*(tensors are fake|on fake tensors|a rehearsal)": OTHER_FRONT_END,
        r"": Edit(f"Move this line out of the compiled function. {OTHER_FRONT_END}"),
    },
    Kind.RECOMPILE: {
        r"^(the layout|tensor |a size or a value)|\.(size|stride)\(": (
            "Nothing, if it stops. A size that has changed once is a symbol from then on, but each type, rank"
            " and device has a plan of its own."
        ),
        r"^the number": (
            "Nothing, if it stops: a number that has changed once is a symbol from then on. One that"
            " becomes text, a key or a `range` is not, and should keep to a few values."
        ),
        r"^(the setting|GLOBAL_STATE)": "Nothing: each combination of modes and settings has its own plan.",
        r"": "Nothing, if it takes only a few values. Each has a plan of its own.",
    },
    Kind.PARTS: {
        r"^it takes no tensors": f"{MODULES_DO_IT} pass its tensors as arguments.",
        r"^it is a method": f"{MODULES_DO_IT} compile the bound method.",
        r"^it calls modules whose hooks": "Nothing. More fuses if blocks are offloaded, and not layers.",
        r"": "Nothing: each module that it calls is compiled.",
    },
}

# What is said of a library's line, in the place of an edit.
OF_A_LIBRARY = {
    Kind.FALLBACK: f"Nothing: the call is {{}}'s own. {ONE_STEP}",
    Kind.BREAK: "Nothing: the line is {}'s own, and the modules around it are still compiled.",
}


def _package_at(line: str) -> str | None:
    """The installed package that has this line, if one does."""
    if not (found := LINE.fullmatch(line)):
        return None
    folders = Path(found[1]).parts
    for folder, name in reversed(list(itertools.pairwise(folders))):
        if folder in ("site-packages", "dist-packages"):
            return name.removesuffix(".py")
    return "Python" if found[1].startswith(sysconfig.get_path("stdlib") + os.sep) else None


def remedy_for(event: Event) -> str:
    remedy = next(
        remedy for pattern, remedy in REMEDIES[event.kind].items() if re.search(pattern, event.cause)
    )
    if not isinstance(remedy, Edit):
        return remedy
    package = _package_at(event.line)
    return OF_A_LIBRARY[event.kind].format(package) if package else remedy.text
