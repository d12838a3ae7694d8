#!/usr/bin/env bash
# Installs what is needed in .venv, then runs every check. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-dev.sh
. .venv/bin/activate
unset PYTHONDONTWRITEBYTECODE  # the modules that are used get compiled once, and the rest never

pytest --collect-only "$@" >/dev/null 2>&1 &  # it compiles the modules and the kernels, while mypy has the other core
ruff check .
ruff format --check .
mypy
lint-imports
wait
OMP_NUM_THREADS=1 pytest --numprocesses auto --maxprocesses 4 --dist worksteal "$@"
