"""Has Nuitka ship the large libraries as they are installed, and compile the rest of the application.

Compiling them would take hours, and they need their own source. Nuitka's package configuration files cannot
say this, so it is a plugin.
"""

import importlib.util
import marshal
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nuitka.plugins.PluginBase import NuitkaPluginBase

from fatwood.freezing import libraries

IMPORTED = re.compile(rb"^\s*(?:from\s+([\w.]+)\s+import|import\s+([\w., ]+))", re.MULTILINE)
UNUSED_STANDARD_MODULES = {"distutils", "ensurepip", "idlelib", "lib2to3", "tkinter", "turtle", "venv"}
REASON = "it is shipped as it is installed"


def _bytecode_of(path: Path, name: str) -> bytes | None:
    """A cache file that Python takes without looking at the source's time."""
    source = path.read_bytes()
    try:
        code = compile(source, name, "exec", dont_inherit=True)
    except SyntaxError:  # It is for another version of Python, and never imported.
        return None
    unchecked_hash = (1).to_bytes(4, "little") + importlib.util.source_hash(source)
    return importlib.util.MAGIC_NUMBER + unchecked_hash + marshal.dumps(code)


def _standard_imports(path: Path) -> Iterator[str]:
    for groups in IMPORTED.findall(path.read_bytes()):
        for name in re.findall(r"(?:^|,)\s*(\w+(?:\.\w+)*)", b"".join(groups).decode()):
            if name.partition(".")[0] in sys.stdlib_module_names - UNUSED_STANDARD_MODULES:
                yield name


class NuitkaPluginFatwood(NuitkaPluginBase):  # type: ignore[misc]
    plugin_name = "fatwood"

    def __init__(self) -> None:
        self._owners = {
            file.parts[0].partition(".")[0]: distribution.name
            for distribution in libraries.with_requirements(libraries.SOURCE_READERS)
            for file in libraries.files_of(distribution)
            if file.suffix in (".py", ".so", ".pyd")
        }
        self._used: set[str] = set()

    def onModuleEncounter(self, module_name: Any, **_: Any) -> tuple[bool, str] | None:
        if owner := self._owners.get(str(module_name.getTopLevelPackageName())):
            self._used.add(owner.replace("-", "_"))
            return False, REASON
        return None

    def _files(self, names: Any) -> Iterator[tuple[Path, str]]:
        for distribution in libraries.with_requirements(names):
            for file in libraries.files_of(distribution):
                yield Path(file.locate()), str(file)

    def getImplicitImports(self, module: Any) -> Iterator[str]:
        """Nuitka does not look into the libraries, so it is told what they use of Python's own."""
        if module.isTopModule():
            sources = (path for path, _ in self._files(libraries.SOURCE_READERS) if path.suffix == ".py")
            for name in sorted({name for path in sources for name in _standard_imports(path)}):
                if self.locateModule(name):
                    yield name
            yield "concurrent.futures.*"

    def considerDataFiles(self, module: Any) -> Iterator[Any]:
        if not module.isTopModule():
            return
        for path, name in self._files(self._used):
            yield self.makeIncludedDataFile(str(path), name, REASON)
            if path.suffix == ".py" and (bytecode := _bytecode_of(path, name)):
                yield self.makeIncludedGeneratedDataFile(
                    bytecode, importlib.util.cache_from_source(name), REASON
                )
