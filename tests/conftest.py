import os
import re

import pytest
import torch

import fatwood


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["FATWOOD_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["FATWOOD_VERIFY_IR"] = "1"


@pytest.fixture(autouse=True)
def _fresh_state():
    fatwood.reset()
    torch.manual_seed(0)


@pytest.fixture
def largest_buffer(capfd, monkeypatch):
    """A function that gives the most bytes of any buffer in the plans compiled so far."""
    monkeypatch.setenv("FATWOOD_DUMP", "1")
    return lambda: max(map(int, re.findall(r"largest buffer: (\d+)", capfd.readouterr().err)))
