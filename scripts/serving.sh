#!/usr/bin/env bash
# Measures vLLM's tokens per second with its own kernels and with bittile's, from the unpacked archive:
# serving.sh [DEVICE [FOLDER]]
#
# FOLDER gets report.tar.gz and summary.txt. Exits 1 if a run failed, or if the two disagree.
# docs/on-a-gpu.md has the method and the options.
set -uo pipefail
source "$(dirname "$0")/supervise.sh"

seconds=1200
folder=bittile-serving
all_steps="dense-w4a16 moe-w4a16 dense-fp8"
must_finish=false

# compare CASE: each gets an even share of the time that is left.
compare() {
    if ! has_torch vllm; then
        note skipped "$1: $python lacks vLLM or a torch that sees the GPU, or time ran out"
        return
    fi
    step "$1" $(($(left) / cases_left--)) env PYTHONPATH="$here/peers${PYTHONPATH:+:$PYTHONPATH}" \
        "$python" "$here/peers/serving.py" "$1" --device "$device" --output "$work/$1.json"
    [ ! -f "$work/$1.txt" ] || while read -r line; do note speed "$1: $line"; done <"$work/$1.txt"
}

for name in $all_steps; do eval "run_$name() { compare $name; }"; done

start "$@"
cases_left=$(wc -w <<<"${steps//,/ }")
run_steps
