import os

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
