#!/usr/bin/env bash
# Quantizes SmolLM2-135M-Instruct with compressed-tensors, unless that is done already, and prints its folder.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

model=$cache/smollm2-w4a16
# That file is written last.
if [ ! -f "$model/expected.safetensors" ]; then
    recipe=${BITTILE_SHARED:-../shared}/checkpoints/quantize_model.py
    [ -f "$recipe" ] || die "$recipe is missing: set BITTILE_SHARED to the folder of reference material"
    venv=$cache/quantize
    "$(scripts/torch-env.sh)" -m venv --system-site-packages "$venv"
    pip_install transformers==5.27.1 compressed-tensors==0.21.0 accelerate==1.16.0
    "$venv/bin/python" "$recipe" "$model" >&2
fi
echo "$model"
