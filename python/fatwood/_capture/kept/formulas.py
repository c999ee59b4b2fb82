"""The small programs of `record/numbers.py` as trees of plain data.

A tree can only say arithmetic on numbers and lists, so no text from a file is ever run.
"""

import ast
import math
import re
from typing import Any

from fatwood._capture.kept import NotKeptError

NODES = {
    name: getattr(ast, name)
    for name in """
    Add And Assign Attribute AugAssign BinOp BoolOp Call Compare Constant Eq ExceptHandler FloorDiv For Gt GtE
    If Is IsNot Load Lt LtE Mod Mult Name NamedExpr Not NotEq Or Pow Return Store Sub Subscript Try Tuple
    UnaryOp USub arg arguments FunctionDef
    """.split()
}
GLOBALS = {"math": math, **{x.__name__: x for x in (Exception, abs, float, int, max, min, range, type)}}
NAMES = re.compile(rf"formula|same|s|count|table|_|[cv]\d+|ceil|floor|{'|'.join(GLOBALS)}")


def to_tree(text: str) -> Any:
    """Of the definition of a function."""
    return _tree_of(ast.parse(text).body[0])


def _tree_of(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_tree_of, node))
    if not isinstance(node, ast.AST):
        return _checked(node)
    if type(node).__name__ not in NODES:
        raise NotKeptError(f"works out a number with a {type(node).__name__}")
    return type(node).__name__, *((name, _tree_of(part)) for name, part in ast.iter_fields(node))


def _checked(leaf: Any) -> Any:
    if type(leaf) not in (bool, int, float, type(None)) and not NAMES.fullmatch(leaf):
        raise NotKeptError(f"works out a number with {leaf}")
    return leaf


def to_function(tree: Any, names: dict[str, Any]) -> Any:
    module = ast.fix_missing_locations(ast.Module([_node_of(tree)], []))
    namespace = {**names, **GLOBALS, "__builtins__": {}}
    exec(compile(module, "<formula>", "exec"), namespace)
    return namespace.pop("formula")


def _node_of(tree: Any) -> Any:
    if isinstance(tree, list):
        return list(map(_node_of, tree))
    if not isinstance(tree, tuple):
        return _checked(tree)
    return NODES[tree[0]](**{name: _node_of(part) for name, part in tree[1:]})
