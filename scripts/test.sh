#!/usr/bin/env bash
# Installs the package and its test tools in .venv, then runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

[ -d .venv ] || python3 -m venv .venv
. .venv/bin/activate
pip install --quiet --no-compile --editable ".[test]"

ruff check .
ruff format --check .
mypy
lint-imports
pytest "$@"
