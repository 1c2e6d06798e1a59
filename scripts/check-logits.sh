#!/usr/bin/env bash
# Quantizes SmolLM2-135M with compressed-tensors, and compares examples/generate on it with transformers.
# Then runs the unquantized model by its name. Arguments go to cargo: `--features cuda` uses a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target} BITTILE_MODEL=$cache/smollm2-w4a16
build=(--manifest-path examples/generate/Cargo.toml --profile quick "$@")

# That file is written last.
if [ ! -f "$BITTILE_MODEL/expected.safetensors" ]; then
    recipe=${BITTILE_SHARED:-../shared}/checkpoints/quantize_model.py
    [ -f "$recipe" ] || die "$recipe is missing: set BITTILE_SHARED to the folder of reference material"
    venv=$cache/quantize
    "$(scripts/torch-env.sh)" -m venv --system-site-packages "$venv"
    pip_install transformers==5.27.1 compressed-tensors==0.21.0 accelerate==1.16.0
    "$venv/bin/python" "$recipe" "$BITTILE_MODEL"
fi
cargo test "${build[@]}" --test logits -- --nocapture

answer=$(cargo run "${build[@]}" -- HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --max-tokens 8)
say "$answer"
[[ $answer == *Paris* ]] || die "the model that was quantized on load gave a wrong answer"
