#!/usr/bin/env bash
# Freezes app.py with one tool, and runs it with no compiler on the path and with its source deleted.
# Usage: build.sh pyinstaller|standalone|onefile FOLDER
set -euo pipefail
source="$(realpath "$(dirname "$0")/app.py")"
mkdir -p "$2/$1"
cd "$2/$1"
cp "$source" app.py

case "$1" in
pyinstaller)
    python -m PyInstaller --noconfirm --log-level WARN app.py
    program=dist/app/app
    ;;
standalone)
    python -m nuitka --standalone "$(python -m fatwood.freezing)" app.py
    program=app.dist/app.bin
    ;;
onefile)
    python -m nuitka --onefile "$(python -m fatwood.freezing)" app.py
    program=./app.bin
    ;;
*)
    echo "the tool must be pyinstaller, standalone or onefile, not $1" >&2
    exit 2
    ;;
esac

rm app.py
env -u PYTHONPATH PATH= "$program"
