#!/usr/bin/env bash
# Installs llama.cpp, vLLM, Triton, servers, harnesses and agent frameworks, each apart, and runs their tests on a CPU.
#
#     scripts/test-backends.sh [gguf] [gguf-pip] [vllm] [triton] [servers] [harnesses] [agents] [floors]
#
# servers needs micromamba.
# gguf takes conda-forge's build if micromamba is there. gguf-pip compiles what pip gives users, and is not run by default.
set -euo pipefail
cd "$(dirname "$0")/.."

VLLM=0.36.0
TRITON=3.9.0  # for vLLM
TORCHS_TRITON=3.7.1  # what torch 2.13 brings

layer() {  # the environment sees .venv's packages behind its own, so torch is installed once
    local site='import sysconfig; print(sysconfig.get_path("purelib"))'
    [ -x "$1/bin/python" ] || .venv/bin/python -m venv --without-pip "$1"
    echo "import site; site.addsitedir('$(.venv/bin/python -c "$site")')" >"$("$1/bin/python" -c "$site")/shared.pth"
}

add() {
    "$1/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts "${@:2}"
}

install_gguf() {
    command -v micromamba >/dev/null || { install_gguf-pip "$1"; return; }
    local python
    python=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_python_version())')
    micromamba create --quiet --yes --prefix "$1" --channel conda-forge "python=$python" llama-cpp-python 'llama.cpp=*=cpu*'
    layer "$1"
    add "$1" gguf
}

install_gguf-pip() {
    layer "$1"
    CMAKE_ARGS=-DLLAVA_BUILD=OFF add "$1" llama-cpp-python gguf
}

install_vllm() {  # the makers' CUDA wheel, without the packages that need a GPU
    layer "$1"
    add "$1" --no-deps "vllm==$VLLM"
    "$1/bin/python" -c 'import importlib.metadata as m; print(*m.requires("vllm"), sep="\n")' |
        grep -viE 'extra ==|^(torch|pynv|flashinfer|apache-tvm|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming)' \
            >"$1/requirements.txt"
    add "$1" "triton==$TRITON" --requirement "$1/requirements.txt"
}

install_triton() {
    layer "$1"
    add "$1" "triton==$TORCHS_TRITON"
}

install_servers() {  # apart, since each brings its own build of ggml
    micromamba create --quiet --yes --prefix "$1/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
    micromamba create --quiet --yes --prefix "$1/ollama" --channel conda-forge 'ollama=*=cpu*'
    layer "$1"
}

install_harnesses() {
    layer "$1"
    add "$1" lm-eval inspect-ai
}

install_agents() {
    layer "$1"
    add "$1" openai-agents 'pydantic-ai-slim[openai]' langchain langchain-openai langgraph smolagents dspy
}

install_floors() {
    layer "$1"
    add "$1" 'transformers==5.17.*' 'numba==0.65.*'
}

scripts/install-dev.sh
unset PYTHONDONTWRITEBYTECODE
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1  # a plugin of .venv may be missing from the older release that hides it
[ $# -gt 0 ] || set -- gguf vllm triton servers harnesses agents floors
for name in "$@"; do
    environment=$PWD/build/environments/$name
    if ! cmp --silent scripts/test-backends.sh "$environment/installed"; then
        rm -rf "$environment"
        "install_$name" "$environment"
        cp scripts/test-backends.sh "$environment/installed"
    fi
    # Triton reads its variable when it is first imported, which torch does.
    PATH=$PATH:$environment/llama.cpp/bin:$environment/ollama/bin OMP_NUM_THREADS=1 TRITON_INTERPRET=1 \
        "$environment/bin/python" -m pytest "tests/engines/test_${name%-pip}.py"
done
