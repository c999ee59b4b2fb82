"""Gives one model a series of requests, in eager and compiled, and says how that went."""

import collections
import concurrent.futures
import contextlib
import copy
import itertools
import re
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

import fatwood
from fatwood._diagnostics import journal

REQUESTS = 6
MOST_RECORDINGS = 4  # For a whole model or pipeline.
TOLERANCE = 2e-4  # Of a result's greatest magnitude.

SETTLED, SLOW, RECORDING, PYTHON, NOT_RUN, WRONG = (
    "settles",
    "settles late",
    "keeps recording",
    "leaves calls to Python",
    "does not run in eager",
    "wrong",
)


class Case(NamedTuple):
    build: Callable[[], Any]  # It gives a module or a pipeline.
    request: Callable[[Any, int, str], Any]  # It takes that, the number of the request, and the device.


@dataclass
class Outcome:
    verdict: str
    cause: str = ""
    recordings: list[int] = field(default_factory=list)  # In each request.
    fallbacks: list[str] = field(default_factory=list)
    details: list[str] = field(default_factory=list)
    seconds: float = 0.0


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def assert_alike(actual, expected):
    for found, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        tolerance = {}
        if wanted.is_floating_point() and wanted.numel():
            ordinary = wanted.where(wanted.abs() < 1e8, 0)  # Models rule things out with huge numbers.
            tolerance = {"rtol": TOLERANCE, "atol": TOLERANCE * float(ordinary.abs().max())}
        torch.testing.assert_close(found, wanted, **tolerance)


def _answers(case, model, device):
    for turn in range(REQUESTS):
        torch.manual_seed(turn)
        with torch.no_grad(), contextlib.redirect_stdout(None):
            answer = case.request(model, turn, device)
        yield answer


def _failure(verdict, error):
    cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return Outcome(verdict, cause, details=traceback.format_exception(error)[-4:])


def try_case(case, device):
    start = time.process_time()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(int)  # Most programs have an idle thread, such as tqdm's, and that limits a rehearsal.
        outcome = _outcome(case, device)
    outcome.seconds = round(time.process_time() - start, 1)
    return outcome


def _outcome(case, device):
    try:
        torch.manual_seed(0)
        plain = case.build().to(device)
        model = copy.deepcopy(plain)
        expected = list(_answers(case, plain, device))
        assert tensors_in(expected), "it gives no tensors"
        assert not any(tensor.isnan().any() for tensor in tensors_in(expected)), "it gives NaN"
    except Exception as error:
        return _failure(NOT_RUN, error)
    fatwood.reset()
    totals = []
    journal.kept.append(events := journal.Journal())
    try:
        for answer, wanted in zip(_answers(case, fatwood.compile(model), device), expected, strict=True):
            assert_alike(answer, wanted)
            totals.append(fatwood.stats())
    except Exception as error:
        return _failure(WRONG, error)
    finally:
        journal.kept.remove(events)
    outcome = _judged(totals)
    outcome.details = [f"{n} x {kind.value} {' | '.join(rest)}" for (kind, *rest), n in events.events.items()]
    return outcome


def _judged(totals):
    """From the statistics after each request."""
    first, last = totals[0], totals[-1]
    recordings = [now - earlier for earlier, now in itertools.pairwise([0, *(t.recordings for t in totals)])]
    verdict, cause = SETTLED if last.recordings <= MOST_RECORDINGS else SLOW, ""
    if in_python := collections.Counter(last.uncompiled) - collections.Counter(first.uncompiled):
        verdict, cause = PYTHON, re.sub(r", at \S+$| \(\S+:\d+\)", "", in_python.most_common(1)[0][0])
    elif recordings[-1]:
        verdict = RECORDING
    elif last.runs == totals[-2].runs:
        verdict, cause = PYTHON, "no plan runs"
    return Outcome(verdict, cause, recordings, sorted(last.fallbacks))
