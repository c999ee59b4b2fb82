"""What a user can do about an event. The first pattern that its cause matches decides."""

import re

from fatwood._diagnostics.journal import Event, Kind

OTHER_FRONT_END = 'Try torch.compile(backend="fatwood"), which traces in another way.'

REMEDIES = {
    Kind.FALLBACK: {
        r"depend on data": "If it is slow, write it with lowered operators, and with torch.where for a mask.",
        r"": "It is one step of the plan. If it is slow, write it with the operators of docs/operators.md.",
    },
    Kind.BREAK: {
        r"cannot be compiled": "Run `fatwood doctor`.",
        r"overlap": "Pass tensors that share no memory, or clone the one that is written to.",
        r"tracing (rounds|took)|mistraces|this PyTorch misses": "Try fatwood.compile.",
        r"^Dynamo": "Move this line out of the compiled function, or try fatwood.compile.",
        r"has been recorded": "Pass what keeps changing as a tensor, or keep it to a few values.",
        r"prints|logs a message": "Return the value, and print or log it outside the compiled function.",
        r"takes a lock": "Take the lock around the call of the compiled function.",
        r"debugger|another thread": "Nothing: a later call is recorded.",
        r"random": "Draw the numbers with PyTorch, or pass them in as a tensor.",
        r"runs a backward pass|`\.grad`|`\.data`": "Compile up to the loss, and call backward outside.",
        r"reads .*values?|out of PyTorch|makes a list": (
            "Keep the value in a tensor and choose with torch.where, or read it outside the function."
        ),
        r"list that holds tensors": "Use torch.stack.",
        r"changes |keeps a tensor|outlives": "Return the value, and store it outside the compiled function.",
        r"torch\.distributed": "Compile the model, and leave collectives outside the compiled function.",
        r"called under|differentiated twice": "Call the uncompiled function here.",
        r"fake": OTHER_FRONT_END,
        r"": f"Move this line out of the compiled function. {OTHER_FRONT_END}",
    },
    Kind.RECOMPILE: {
        r"size|stride|shape": "Nothing, if it stops: a size that has changed once is a symbol from then on.",
        r"": "Nothing, if it takes only a few values. Otherwise pass it as a tensor.",
    },
}


def remedy_for(event: Event) -> str:
    return next(remedy for pattern, remedy in REMEDIES[event.kind].items() if re.search(pattern, event.cause))
