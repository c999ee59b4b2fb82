"""Reports, and the names that profilers see."""

import json
import os
import re
import shutil
import sys
import time
import warnings
from pathlib import Path

import pytest
import torch
import transformers

import fatwood
from fatwood._diagnostics import progress
from fatwood._diagnostics.journal import Event, Kind
from fatwood._inspect.explain import report_on
from fatwood._inspect.remedies import remedy_for
from support import compiled, on_each_device, on_each_front_end, run_command

MARKUP = "</title><img src=x onerror=alert(1)>&amp;"


@torch.library.custom_op("explained::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_fake(lambda x: torch.empty_like(x))


def layer(x, weight):
    shifted = x.sin() + 1
    scaled = shifted * x
    return double(scaled @ weight)


class Talkative(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(8, 8)

    def forward(self, x):
        x = self.linear(x.cos())
        print("<b>halfway</b>")
        return x.tanh()


def rows_of(report):
    return [row for graph in report.graphs for row in graph.rows]


@on_each_device
@on_each_front_end
def test_a_report_has_fused_lines_times_and_fallbacks(compile, device):
    report = fatwood.explain(compile(layer), *torch.randn(2, 256, 256, device=device))
    (fused,) = (row for row in rows_of(report) if any("sin" in name for name, _ in row.step.origins))
    lines = {int(re.search(r"test_explain.py:(\d+)", line)[1]) for _, line in fused.step.origins}
    assert lines == {layer.__code__.co_firstlineno + 1, layer.__code__.co_firstlineno + 2}
    assert fused.seconds > 0 and fused.limit == "memory" and fused.step.kernel.code
    assert [row.step.operations for row in rows_of(report) if row.step.operations] == [2 * 256**3]
    (event,) = report.events
    assert event.subject == "explained.double.default" and "test_explain.py" in event.line
    assert "1 graph compiled" in str(report) and "1 fallback, 0 breaks" in str(report)


@on_each_front_end
def test_a_break_has_its_cause_and_line(compile):
    report = fatwood.explain(compile(Talkative()), torch.randn(4, 8))
    (event,) = report.events
    assert event.kind.value == "break" and "print" in event.cause
    assert f"test_explain.py:{Talkative.forward.__code__.co_firstlineno + 2}" in event.line
    assert report.graphs


@pytest.mark.parametrize("wrap", ["fatwood.compile(scale)", "torch.compile(scale, backend='fatwood')"])
def test_the_command_reports_a_recompile_even_if_the_script_fails(wrap, tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch, fatwood\n"
        "def scale(x, how):\n"
        "    return x.sin() if how == 'sine' else x.cos()\n"
        f"run = {wrap}\n"
        "for how in sys.argv[1:] * 2:\n"
        "    run(torch.ones(4), how)\n"
        "sys.exit(3)\n"
    )
    done = run_command("explain", "-o", "page.html", "script.py", "sine", "cosine", cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    assert "2 graphs" in done.stdout and re.search(r"recompile in scale: .*(how|args\[1\])", done.stdout)
    assert "recompile" in (tmp_path / "page.html").read_text()


def test_the_command_names_a_missing_script(tmp_path):
    done = run_command("explain", "absent.py", cwd=tmp_path)
    assert done.returncode == 1 and "absent.py" in done.stderr and "Traceback" not in done.stderr


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


def opened(browser, report, path):
    report.save(path)
    page, happenings = browser.new_page(), []
    for kind in ("request", "console", "pageerror", "dialog"):
        page.on(kind, happenings.append)
    page.goto(path.as_uri())
    assert [request.url for request in happenings] == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


@pytest.mark.needs_program("chromium")
def test_the_page_of_gpt2_in_a_browser(browser, tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=2, vocab_size=1000)).eval()
    with torch.no_grad():
        report = fatwood.explain(model, torch.arange(256)[None], use_cache=False)
    page = opened(browser, report, tmp_path / "page.html")
    steps = page.locator("table.steps").inner_text()
    assert "modeling_gpt2.py" in steps and "% of arithmetic" in steps and "fw_attention" in steps
    assert page.locator("svg rect").count() > 5 and page.locator("svg").bounding_box()["height"] > 50
    code = page.locator("details pre").first
    assert not code.is_visible()
    page.locator("details summary").first.click()
    assert code.is_visible() and code.inner_text()


@pytest.mark.needs_program("chromium")
def test_the_page_of_a_break_keeps_markup_as_text(browser, tmp_path):
    model = type(MARKUP, (Talkative,), {})()
    page = opened(browser, fatwood.explain(model, torch.randn(4, 8)), tmp_path / "page.html")
    assert page.locator("h1").inner_text() == MARKUP and page.title() == f"Fatwood: {MARKUP}"
    events = page.locator("table.events").inner_text()
    assert 'print("<b>halfway</b>")' in events and "outside the compiled function" in events
    assert page.locator("img, b").count() == 0


def wave(x):
    return x.sin() * x


@on_each_device
def test_the_profiler_sees_kernels_by_name(device):
    run, x = compiled(wave), torch.randn(64, device=device)
    run(x)
    with torch.profiler.profile() as profile:
        torch.testing.assert_close(run(x), wave(x))
    names = {event.name for event in profile.events()}
    assert "fatwood: wave" in names and any(re.match(r"fw_.*sin", name) for name in names), names


def test_perf_finds_the_names_of_generated_code(monkeypatch):
    monkeypatch.setenv("FATWOOD_PERF_MAP", "1")
    compiled(wave)(torch.randn(64))
    path = Path(f"/tmp/perf-{os.getpid()}.map")
    address, _, name = path.read_text().split()
    path.unlink()
    executable = re.findall(r"^(\w+)-(\w+) r-xp", Path("/proc/self/maps").read_text(), re.M)
    assert "sin" in name and any(int(low, 16) <= int(address, 16) < int(high, 16) for low, high in executable)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal_and_is_erased(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with progress.shown("outer"), progress.shown("inner"):
        time.sleep(0.3)
    shown = capsys.readouterr().err
    assert ("compiling outer" in shown and shown.endswith(progress.ERASE)) if is_terminal else not shown
    assert "inner" not in shown


def test_messages_go_through_logging(caplog):
    with caplog.at_level("INFO", "fatwood"):
        compiled(layer)(*torch.randn(2, 8, 8))
    assert "compiled layer" in caplog.text and "fallback in explained.double" in caplog.text


def advice_for(function, *calls):
    """For each event, by its cause."""
    run = fatwood.compile(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        report = report_on("calls", lambda: [run(*call) for call in calls])
    return {event.cause: remedy_for(event) for event in report.events}


X, TYPES = torch.ones(4), (torch.int8, torch.int16, torch.int32)

ADVICE = {
    "a size": (lambda x: x + 1, [(X,), (X[:3],)], "the layout of the tensor args[0]", "each type, rank"),
    "a type": (lambda x: x + 1, [(X,), (X.long(),)], "the layout of the tensor args[0]", "each type, rank"),
    "a number": (torch.mul, [(X, 2.0), (X, 3.0)], "the number args[1]", "is a symbol from then on"),
    "a text": (lambda x, size: x * len(size), [(X, "a"), (X, "bc")], "args[1] has changed", "a few values"),
    "many ranks": (
        torch.neg,
        [(X.new_ones([1] * rank, dtype=t),) for rank in range(6) for t in TYPES],
        "16 times",
        "Pad the tensor",
    ),
    "many numbers": (
        lambda x, n: x * len(str(n)),
        [(X, n) for n in range(18)],
        "16 times",
        "that number in a",
    ),
    "no tensors": (lambda: X + 1, [()], "takes no tensors", "pass its tensors"),
    "own line": (lambda x: x.numpy(), [(X,)], "out of PyTorch", "Compute with the tensor"),
}


@pytest.mark.parametrize("name", ADVICE)
def test_the_advice_fits_what_has_happened(name):
    function, calls, cause, words = ADVICE[name]
    (advice,) = (advice for found, advice in advice_for(function, *calls).items() if cause in found)
    assert words in advice


@pytest.mark.parametrize("kind", [Kind.BREAK, Kind.FALLBACK])
@pytest.mark.parametrize("home", [torch.nn.modules.rnn, pytest, json])
def test_nobody_is_told_to_change_a_library(home, kind):
    advice = remedy_for(Event(kind, "forward", "it prints", f"{home.__file__}:1"))
    owner = "Python" if home is json else home.__name__.partition(".")[0]
    assert advice.startswith("Nothing") and f"{owner}'s own" in advice


class Decoder(torch.nn.Linear):
    def decode(self, x):
        return self(x).tanh()


def test_each_call_that_is_meant_to_run_as_python_is_counted_apart():
    model = fatwood.compile(Decoder(4, 4), strict=True)
    functions = [fatwood.compile(f, strict=True) for f in (lambda: model(X), lambda: X.numpy())]
    for _ in range(3):
        model.decode(X), *(function() for function in functions)
    counts = [
        [(re.search("it (.*), at", reason)[1][:20], n) for reason, n in found.items()]
        for found in (fatwood.stats().in_parts, fatwood.stats().uncompiled)
    ]
    assert counts[0] == [("is a method other th", 3), ("takes no tensors", 4)]
    assert counts[1] == [("takes the memory or ", 2)]


def test_a_function_with_neither_tensors_nor_modules_is_compiled_from_its_second_call():
    run = fatwood.compile(lambda rows: X.expand(rows, 4).cumsum(0), strict=True)
    for rows in (2, 2, 2, 3, 4):
        torch.testing.assert_close(run(rows), X.expand(rows, 4).cumsum(0))
    assert (fatwood.stats().runs, fatwood.stats().uncompiled) == (2, {})
