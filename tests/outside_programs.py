"""A plugin for the tests that need a program which pip does not supply.

A test with the mark `needs_program` is skipped where the program is absent, and one line at the end names all
such tests. Under FATWOOD_TEST_STRICT=ON, as in CI, it fails instead. The C tests do the same in `c/check.c`,
and list what they skip in the file that FATWOOD_TEST_SKIPS names, so that the one line has those too.
"""

import os
import shutil
from pathlib import Path

import pytest

REASON = "this machine lacks the program "


@pytest.hookimpl(tryfirst=True)  # Before the fixtures, which may start the program.
def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs_program"):
        if not shutil.which(program := mark.args[0]):
            is_strict = os.environ.get("FATWOOD_TEST_STRICT") == "ON"
            (pytest.fail if is_strict else pytest.skip)(REASON + program)


def pytest_terminal_summary(terminalreporter):
    listing = Path(os.environ.get("FATWOOD_TEST_SKIPS", ""))
    skips = [line.split() for line in listing.read_text().splitlines()] if listing.is_file() else []
    for report in terminalreporter.stats.get("skipped", ()):
        *_, reason = report.longrepr
        if program := reason.partition(REASON)[2]:
            skips.append([program, report.nodeid.rpartition("::")[2]])
    tests = {}
    for program, test in sorted(skips):
        tests.setdefault(program, []).append(test)
    if tests:
        parts = [f"{program} ({', '.join(names)})" for program, names in tests.items()]
        terminalreporter.write_line(f"Skipped for want of a program: {'; '.join(parts)}", yellow=True)
