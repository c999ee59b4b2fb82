"""What becomes of a test whose program is not installed."""

from pathlib import Path

import pytest

from support import run_python

TESTS = """
import pytest

@pytest.fixture
def started():
    raise FileNotFoundError

@pytest.mark.needs_program("absent-program")
def test_absent(started): ...

@pytest.mark.needs_program("sh")
def test_present(): ...

@pytest.mark.skip
def test_other(): ...
"""


@pytest.mark.parametrize(("strict", "outcome"), [("OFF", "1 passed, 2 skipped"), ("ON", "1 error")])
def test_it_is_named_in_one_line_or_fails_if_strict(strict, outcome, tmp_path):
    (tmp_path / "test_sample.py").write_text(TESTS)
    (tmp_path / "skips").write_text("objdump of_c\n")
    done = run_python(
        *("-m", "pytest", "-p", "outside_programs"),
        cwd=tmp_path,
        PYTHONPATH=str(Path(__file__).parent),
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
        FATWOOD_TEST_STRICT=strict,
        FATWOOD_TEST_SKIPS="skips",
    )
    assert outcome in done.stdout and bool(done.returncode) == (strict == "ON")
    line = "Skipped for want of a program: absent-program (test_absent); objdump (of_c)\n"
    assert (line in done.stdout) == (strict == "OFF")
