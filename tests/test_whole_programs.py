"""The programs of tests/cases/programs.py, which use a compiled function as training loops and servers do."""

import functools
import re

import pytest
import torch

import fatwood
from cases import programs
from support import compiled

CASES = {n.removeprefix("case_"): case for n, case in vars(programs).items() if n.startswith("case_")}

# The backend may refuse a second derivative or a second backward pass, if it says so.
DIFFERENTIATED_TWICE = {
    "forces_are_trained_after_energies",
    "derivative_taken_inside_is_differentiable",
    "independent_results_get_separate_backward_passes",
}
REFUSAL = re.compile("second derivative|double backward|create_graph|a second time")

# Under `fatwood.compile` some calls of these are left to eager, as the manual says, and no call of any other.
PARTLY_IN_EAGER = {
    "forces_are_trained_after_energies": "is differentiated twice",
    "dual_input_keeps_its_tangent": "forward-mode differentiation",
    "error_from_the_data_is_caught_inside": "ZeroDivisionError",
    "threads_share_a_cold_model": "another thread",
}

# These go wrong in `torch.compile` itself, where no backend can help. The test checks that they do.
FAULTS_OF_DYNAMO = {
    "scheduler_built_after_the_step_is_compiled",
    "python_shuffle_draws_anew",
    "subclass_override_applies_once",
    "error_from_the_data_is_caught_inside",
    "adapter_weight_set_through_the_wrapper",
}


@pytest.mark.parametrize("name", CASES)
def test_captured_program_behaves_like_eager(name):
    CASES[name](fatwood.compile)
    stats = fatwood.stats()
    assert stats.runs
    if reason := PARTLY_IN_EAGER.get(name):
        assert all(reason in each for each in stats.uncompiled)
    else:
        assert not stats.uncompiled


@pytest.mark.parametrize("name", CASES)
def test_program_under_the_backend_behaves_like_eager(name):
    torch.compiler.reset()
    try:
        CASES[name](compiled)
    except Exception as error:
        if name in DIFFERENTIATED_TWICE and isinstance(error, RuntimeError) and REFUSAL.search(str(error)):
            return
        if name not in FAULTS_OF_DYNAMO:
            raise
        torch.compiler.reset()
        with pytest.raises(type(error)):
            CASES[name](functools.partial(torch.compile, backend="eager"))
        pytest.xfail('it fails with backend="eager" too')
