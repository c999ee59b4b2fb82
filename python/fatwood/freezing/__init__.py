"""What PyInstaller and Nuitka need in order to freeze an application that uses Fatwood."""

from pathlib import Path

FOLDER = Path(__file__).parent


def pyinstaller_hook_folders() -> list[str]:
    """PyInstaller finds this through its entry point."""
    return [str(FOLDER / "pyinstaller")]
