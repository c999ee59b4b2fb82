"""Has PyInstaller collect Fatwood whole, and keep the source of the libraries that read their own."""

from PyInstaller.utils.hooks import collect_submodules, copy_metadata

from fatwood.freezing import libraries

hiddenimports = collect_submodules("fatwood", lambda name: not name.startswith("fatwood.freezing"))
module_collection_mode = dict.fromkeys([*libraries.SOURCE_READERS.keys() - {"fatwood"}, libraries.UNNEEDED], "pyz+py")

# Libraries ask each other's versions, and `torch.compile` finds the backend by its entry point.
datas = [
    entry
    for distribution in libraries.with_requirements(libraries.SOURCE_READERS)
    for entry in copy_metadata(distribution.name)
]
