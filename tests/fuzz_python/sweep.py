"""Checks seeds in a child process, so that a crash or a hang is just a symptom, and shrinks failures."""

import gc
import multiprocessing
import signal
import traceback
from dataclasses import dataclass, replace

import torch

from fuzz_python.compare import Outcome, compare
from fuzz_python.programs import random_program

SECONDS_FOR_A_PROGRAM = 120
FORK = multiprocessing.get_context("fork")  # A child that imported PyTorch anew would take seconds to start.


def _serve(connection):
    torch.set_num_threads(1)  # It replaces the pool that the fork broke, before autograd's threads race to.
    gc.freeze()  # A collection would copy every page of the parent that it visits.
    while True:
        program = connection.recv()
        signal.alarm(SECONDS_FOR_A_PROGRAM)
        try:
            connection.send(compare(program))
        except Exception:
            connection.send(Outcome("it cannot be set up or observed", traceback.format_exc(-3)))
        signal.alarm(0)


class Child:
    """A process that compares programs. Another takes its place if it dies."""

    def __enter__(self):
        self._connection, theirs = FORK.Pipe()
        self._process = FORK.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._connection.close()

    def compare(self, program):
        self._connection.send(program)
        try:
            return self._connection.recv()
        except EOFError:
            self._process.join()
            code = self._process.exitcode
            self.__exit__()
            self.__enter__()
            symptom = "a hang" if code == -signal.SIGALRM else "a crash"
            return Outcome(symptom, f"the process ended with status {code}")


def shrink(child, program, outcome):
    """The smallest part of a program that has the same symptom, and its outcome."""
    tried, is_shrinking = set(), outcome.symptom != "a hang"
    while is_shrinking:
        is_shrinking, position = False, 0
        # After a success it goes on from the same position, since the candidates before it have just failed.
        while True:
            if outcome.step is not None:
                program = replace(program, steps=program.steps[: outcome.step + 1])
            candidates = list(program.smaller())
            if position >= len(candidates):
                break
            candidate = candidates[position]
            if candidate not in tried and (again := child.compare(candidate)).symptom == outcome.symptom:
                program, outcome, is_shrinking = candidate, again, True
            else:
                tried.add(candidate)
                position += 1
    return program, outcome


@dataclass(frozen=True)
class Result:
    phase: str
    calls: int
    replays: int
    fault: str = ""  # What kind it is.
    report: str = ""


def check_seed(child, seed, *, shrinks=True):
    program = random_program(seed)
    outcome = child.compare(program)
    phase = "training" if program.mode == "training" else "inference"
    result = Result(phase, outcome.calls, outcome.replays)
    if not (fault := outcome.symptom):
        return result
    if shrinks:
        program, outcome = shrink(child, program, outcome)
        fault = f"{program.subject()}: {fault}"
    comments = [f"# {line}" for line in (f"Seed {seed}, {fault}", *outcome.detail.splitlines())]
    return replace(result, fault=fault, report="\n".join([*comments, program.script(outcome.failing_steps)]))


def check_seeds(seeds, *, shrinks=True):
    with Child() as child:
        return [check_seed(child, seed, shrinks=shrinks) for seed in seeds]
