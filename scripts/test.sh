#!/usr/bin/env bash
# Installs the package and its test tools in .venv, then runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .venv ] || python3 -m venv .venv
. .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # the modules that are used get compiled once, and the rest never
pip install --quiet --upgrade pip
pip install --quiet --no-compile --editable ".[test]"

ruff check .
ruff format --check .
mypy
lint-imports
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
