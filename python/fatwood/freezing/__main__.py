"""Prints the flag that a Nuitka build needs."""

from fatwood.freezing import FOLDER

print(f"--user-plugin={FOLDER / 'nuitka_plugin.py'}")
