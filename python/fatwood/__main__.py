"""The command `fatwood`."""

import argparse
import dataclasses
import io
import json
import runpy
import sys
import traceback
from pathlib import Path

from fatwood._core import UnavailableError
from fatwood._inspect import doctor
from fatwood._inspect.figures import counted
from fatwood._system import cache
from fatwood._system.supported import require_torch


def _run_doctor(given: argparse.Namespace) -> int:
    findings = list(doctor.examine())
    works = all(finding.status != "error" for finding in findings)
    if given.json:
        print(json.dumps({"works": works, "findings": list(map(dataclasses.asdict, findings))}, indent=2))
    else:
        print(
            *findings,
            "",
            "Fatwood works." if works else "Fatwood cannot work until the errors are mended.",
            sep="\n",
        )
    return int(not works)


def _run_explain(given: argparse.Namespace) -> int:
    script, page = given.script.resolve(), given.output.resolve()  # The script may change the working folder.
    script.open().close()
    page.parent.resolve(strict=True)
    require_torch()
    from fatwood._inspect.explain import report_on

    status = 0

    def run_script() -> None:
        nonlocal status
        sys.argv, sys.path[0] = [str(given.script), *given.arguments], str(script.parent)
        try:
            runpy.run_path(str(script), run_name="__main__")
        except SystemExit as stop:
            status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
            if not isinstance(stop.code, int | None):
                print(stop.code, file=sys.stderr)
        except (Exception, KeyboardInterrupt):  # What has happened so far is still worth a report.
            traceback.print_exc()
            status = 1

    report = report_on(script.name, run_script)
    print(report)
    if not report.graphs and not report.events:
        print("No compiled graph has run. fatwood.compile records a first call, and compiles for the second.")
    report.save(page)
    print(f"\nThe whole report is in {page}")
    return status


def _run_cache(given: argparse.Namespace) -> int:
    entries = cache.entries()
    held = f"{counted(len(entries), 'file')}, {sum(path.stat().st_size for path in entries) / 1e6:.1f} MB"
    if given.action == "clear":
        for path in entries:
            path.unlink(missing_ok=True)
    print(f"{cache.directory()}: {'removed ' * (given.action == 'clear')}{held}")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fatwood", description="A compiler for PyTorch models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    doctor_command = commands.add_parser("doctor", help="check this machine, and run a kernel on each device")
    doctor_command.add_argument("--json", action="store_true", help="print the findings as JSON")
    doctor_command.set_defaults(run=_run_doctor)

    explain = commands.add_parser("explain", help="run a script, and report on what it compiles")
    explain.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("fatwood-report.html"),
        help="the page to write (%(default)s)",
    )
    explain.add_argument("script", type=Path)
    explain.add_argument("arguments", nargs=argparse.REMAINDER, help="for the script")
    explain.set_defaults(run=_run_explain)

    cache_command = commands.add_parser("cache", help="show or clear the cache of CUDA kernels")
    cache_command.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    cache_command.set_defaults(run=_run_cache)
    return parser


def main() -> None:
    # On Windows a pipe has the system's code page, which may lack the letters of a path.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    given = _parser().parse_args()
    try:
        sys.exit(given.run(given))
    except (OSError, ImportError, UnavailableError) as error:
        sys.exit(f"fatwood: {error}")


if __name__ == "__main__":
    main()
