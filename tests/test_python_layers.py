"""The layering of the Python packages. Every import counts, even one inside a function or only for types."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

from support import run_python

ROOT = Path(__file__).parents[1] / "python"

# Each part may import itself and those of earlier layers.
PACKAGE_LAYERS = [["_core", "_options"], ["_system", "_diagnostics"], ["_pytorch"], ["_bridge"], ["_run"]]
PACKAGE_LAYERS += [["_autograd", "_verify", "_export"], ["_capture", "_dynamo", "_generation"]]
PACKAGE_LAYERS += [["_inspect", "_integrations", "backend", "freezing"], ["__init__"], ["__main__"]]
CAPTURE_LAYERS = [
    ["__init__", "offloading", "prologue", "refusal", "updates"],
    ["watch"],
    ["record"],
    ["guard"],
    ["replay"],
    ["kept"],
    ["recording"],
]
CAPTURE_LAYERS += [["oracle", "scope"], ["cache"], ["loop", "wrappers"]]
LAYERS = {"fatwood": PACKAGE_LAYERS, "fatwood._capture": CAPTURE_LAYERS}

TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text())
    for path in sorted(ROOT.rglob("*.py"))
}
MODULES = {*TREES, "fatwood._core"}


def imported_names(tree):
    """As in `torch.fx.Node`, for `from torch.fx import Node`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_of(name):
    """Fatwood's module that it is or that defines it, if any."""
    if found := MODULES & {name, f"{name}.__init__"}:
        return found.pop()
    return module_of(name.rpartition(".")[0]) if name else None


IMPORTS = {name: set(filter(None, map(module_of, imported_names(tree)))) for name, tree in TREES.items()}


def part_of(module, package):
    return module.removeprefix(f"{package}.").partition(".")[0] if module.startswith(f"{package}.") else None


@pytest.mark.parametrize("package", LAYERS)
def test_each_part_imports_only_earlier_layers(package):
    depths = {part: depth for depth, layer in enumerate(LAYERS[package]) for part in layer}
    assert {part_of(module, package) for module in MODULES} - {None} == set(depths)
    offences = [
        f"{module} imports {imported}"
        for module, imports in IMPORTS.items()
        for imported in imports
        if (user := part_of(module, package)) and (used := part_of(imported, package))
        if used != user and depths[used] >= depths[user]
    ]
    assert offences == []


def test_there_is_no_import_cycle():
    """To import a module is also to run the `__init__` of each package that is entered on the way to it."""

    def entered(module, imported):
        packages = [imported[: dot.end()] for dot in re.finditer(r"\.", imported)]
        return {f"{package}__init__" for package in packages if not module.startswith(package)} & MODULES

    graph = {
        module: imports.union(*(entered(module, imported) for imported in imports))
        for module, imports in IMPORTS.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises for a cycle, and names it.
    assert order.index("fatwood._bridge.tracer") < order.index("fatwood._run.compiler")


def test_every_module_says_what_it_is_for():
    assert [name for name, tree in TREES.items() if not ast.get_docstring(tree)] == []


def is_private(name):
    return name.startswith("_") and not name.endswith("_")


def attributes_in(tree):
    """The text of each object whose attribute is named, and that name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and re.fullmatch("(get|has|set)attr", ast.unparse(node.func)):
            yield ast.unparse(node.args[0]), str(getattr(node.args[1], "value", ""))


def test_only_one_package_uses_what_is_private_to_pytorch():
    """Elsewhere a private attribute must be the standard library's, or one of Fatwood's own classes'.

    An integration may use its library's.
    """
    trees = {module: tree for module, tree in TREES.items() if part_of(module, "fatwood") != "_pytorch"}
    uses = [(module, *use) for module, tree in trees.items() for use in set(attributes_in(tree))]
    own = {name for _, owner, name in uses if owner in ("self", "super()")} | {"_fields", "_make", "_replace"}
    offences = [
        f"{module}: {owner}.{name}"
        for module, owner, name in uses
        if is_private(name) and not name.startswith("_fatwood")
        if owner.startswith("torch")
        or not (name in own or "._integrations." in module or re.match(r"(sys|logging)\b", owner))
    ]
    for module, tree in trees.items():
        offences += [f"{module}: {name}" for name in imported_names(tree) if re.match(r"torch.*\._", name)]
    assert offences == []


def test_the_package_and_its_command_start_without_pytorch():
    done = run_python("-c", "import sys, fatwood.__main__; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr
