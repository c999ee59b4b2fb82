import dataclasses
import os
import re
from unittest import mock

import pytest
import torch

import fatwood
from fatwood import _options
from fatwood._capture.replay import faults

pytest_plugins = ["outside_programs"]


def pytest_addoption(parser):
    parser.addoption("--verify", action="store_true", help="compile everything with verify=True")
    parser.addoption("--manual", metavar="COMMIT", help="run the code of that commit's manual")


@pytest.fixture(autouse=True)
def _verified(request, monkeypatch):
    if request.config.getoption("--verify"):
        verified = dataclasses.make_dataclass(
            "Options", [("verify", bool, True)], bases=(_options.Options,), frozen=True
        )
        monkeypatch.setattr(_options, "Options", verified)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FATWOOD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FATWOOD_VERIFY_IR"] = "1"
    os.environ["PYTHONWARNINGS"] = "error:Fatwood's plan has failed"  # For the processes that tests start.


@pytest.fixture(autouse=True)
def _fresh_state():
    fatwood.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def failed_plans():
    """A test fails if Python has covered for a plan, unless the test resets this mock."""
    with mock.patch.object(faults, "report", wraps=faults.report) as report:
        yield report
    assert not report.called, report.call_args.args[0].reason


@pytest.fixture
def largest_buffer(capfd, monkeypatch):
    """A function that gives the most bytes of any buffer in the plans compiled so far."""
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    return lambda: max(map(int, re.findall(r"largest buffer: (\d+)", capfd.readouterr().err)))
