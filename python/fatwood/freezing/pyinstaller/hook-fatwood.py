"""Has PyInstaller collect Fatwood whole, and keep the source of the libraries that read their own."""

from PyInstaller.utils.hooks import collect_dynamic_libs, collect_submodules, copy_metadata

from fatwood.freezing import libraries

hiddenimports = collect_submodules("fatwood", lambda name: not name.startswith("fatwood.freezing"))
module_collection_mode = dict.fromkeys(
    [*libraries.SOURCE_READERS.keys() - {"fatwood"}, libraries.UNNEEDED], "pyz+py"
)

# Libraries ask each other's versions, and some read tables when they are imported.
datas = []
for distribution in libraries.with_requirements(libraries.SOURCE_READERS):
    datas += copy_metadata(distribution.name)
    tables = [file for file in libraries.files_of(distribution) if file.suffix == ".json"]
    datas += [(str(file.locate()), str(file.parent)) for file in tables]

# It loads its operators by path, which no import shows.
binaries = collect_dynamic_libs("torchvision", search_patterns=["*.so", "*.pyd"])
