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
workers=$(($(getconf _NPROCESSORS_ONLN) + 1))  # one more than the cores, since tests also wait for programs
OMP_NUM_THREADS=1 pytest --numprocesses "$workers" --maxprocesses 4 --dist worksteal "$@"
