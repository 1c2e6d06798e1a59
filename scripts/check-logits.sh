#!/usr/bin/env bash
# Quantizes SmolLM2-135M with compressed-tensors, and compares examples/generate on it with transformers.
# Then runs the unquantized model by its name. Arguments go to cargo: `--features cuda` uses a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

BITTILE_MODEL=$(scripts/smollm2.sh)
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target} BITTILE_MODEL
build=(--manifest-path examples/generate/Cargo.toml --profile quick "$@")

cargo test "${build[@]}" --test logits -- --nocapture

answer=$(cargo run "${build[@]}" -- HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --max-tokens 8)
say "$answer"
[[ $answer == *Paris* ]] || die "the model that was quantized on load gave a wrong answer"
