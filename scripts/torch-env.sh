#!/usr/bin/env bash
# Installs a Python with a CPU build of torch, unless it is there already, and prints the path of its interpreter.
# It comes from conda-forge, because PyPI's torch for Linux is the CUDA build, of several gigabytes.
set -euo pipefail
source "$(dirname "$0")/common.sh"

packages=(python=3.13 pytorch-cpu=2.14.1 numpy safetensors matplotlib-base pytest pip)
prefix=$cache/torch
stamp=$prefix/.bittile-packages

if [ "$(cat "$stamp" 2>/dev/null)" != "${packages[*]}" ]; then
    pip_install py-rattler==0.28.0
    say "installing from conda-forge into $prefix: ${packages[*]}"
    "$venv/bin/python" "$root/scripts/conda_install.py" "$prefix" "${packages[@]}"
    echo "${packages[*]}" >"$stamp"
fi
echo "$prefix/bin/python"
