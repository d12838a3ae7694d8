#!/usr/bin/env bash
# Installs the package and its test tools in .venv, unless that was done for this pyproject.toml.
set -euo pipefail
cd "$(dirname "$0")/.."

cmp --silent pyproject.toml .venv/installed.toml && exit
[ -d .venv ] || python3 -m venv .venv
.venv/bin/pip install --quiet --upgrade pip
.venv/bin/pip install --quiet --no-compile --editable ".[test]"
cp pyproject.toml .venv/installed.toml
