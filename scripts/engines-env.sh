#!/usr/bin/env bash
# Installs vLLM, SGLang, transformers and PEFT over the CPU build of torch, unless they are there already, and prints the
# path of the interpreter. The engines' wheels are for CUDA, but their Python is complete, and the tests use only that.
set -euo pipefail
source "$(dirname "$0")/common.sh"

lists=$root/python/tests/engines
prefix=$cache/engines
stamp=$prefix/.bittile-packages
torch=$("$root/scripts/torch-env.sh")
wanted=$(cat "$0" "$lists"/{requirements,excluded}.txt "$(dirname "$torch")/../.bittile-packages" | sha256sum)

if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
    pip_install uv==0.14.0
    say "installing from PyPI into $prefix:" $(grep -v '^#' "$lists/requirements.txt") sglang
    "$torch" -m venv --clear --system-site-packages --without-pip "$prefix"
    install=("$venv/bin/uv" pip install --quiet --python "$prefix/bin/python")
    "${install[@]}" --requirements "$lists/requirements.txt" --excludes "$lists/excluded.txt"
    # Its pins conflict with vLLM's.
    "${install[@]}" --no-deps sglang==1.0.1
    echo "$wanted" >"$stamp"
fi
echo "$prefix/bin/python"
