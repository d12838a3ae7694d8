#!/usr/bin/env bash
# Checks that pip could install each extra in one plain command. It reads only the packages' metadata.
set -euo pipefail
cd "$(dirname "$0")/.."

scripts/install-dev.sh
export SSL_CERT_FILE=${SSL_CERT_FILE:-${PIP_CERT:-$(.venv/bin/python -m certifi)}}  # uv does not read pip's settings

resolve() {  # an extra, and then requirements that the result must meet too
    printf '%s\n' "${@:2}" | .venv/bin/uv pip compile --quiet --python .venv/bin/python --extra "$1" pyproject.toml - >/dev/null
    echo "The extra $1 resolves${2:+, with ${*:2}}."
}

for extra in explore serve gguf inspect; do
    resolve "$extra"
done
resolve lm-eval 'pytablewriter>=1'  # a resolver would otherwise get round a conflict with an ancient release
resolve vllm 'vllm==0.35.*'
resolve vllm 'vllm==0.36.*'
