#!/usr/bin/env bash
# Checks bittile on a real GPU within ten minutes, from the unpacked archive: hardware-check.sh [DEVICE [FOLDER]]
#
# A failed step does not stop the others. FOLDER gets report.tar.gz and summary.txt. Exits 1 if anything failed.
# docs/on-a-gpu.md has the steps and the options.
set -uo pipefail
source "$(dirname "$0")/supervise.sh"

seconds=570
folder=bittile-report
all_steps="checkpoint selftest stress corpus formats torch sanitizer"

# verify NAME: few rows and many take different instructions.
verify() {
    step "$1" $((3 * patience)) "${bittile[@]}" verify "$here/checkpoints/$1" --m 1,200 "${dtype[@]}"
}

run_checkpoint() {
    local name=ct-w4-sym-g128
    if step instructions "$patience" "${bittile[@]}" inspect "$here/checkpoints/$name" "${dtype[@]}"; then
        note uses "$(grep -oP '\b(mma|wgmma|tcgen05)\.\S+' "$work/instructions.txt" | sort -u | tr '\n' ' ')"
    fi
    verify "$name"
}

run_selftest() { checks selftest "$(share 30)" "$patience" "${bittile[@]}" --json selftest --only "$only"; }

run_stress() { checks stress "$(share 25)" $((2 * patience)) "${bittile[@]}" --json selftest --stress --only "$only"; }

run_corpus() {
    local launch name target ptx
    for launch in "$here"/ptx-corpus/*"$only"*/launch.json; do
        name=$(basename "$(dirname "$launch")")
        target=$(field "$launch" target)
        ptx=$(field "$launch" ptx_version)
        # Code for an `a` target runs on that architecture alone; other code also runs on later ones.
        if [ -z "$target" ]; then
            note FAILED "corpus: no case has \"$only\" in its name"
        elif [[ $target == *a && $target != "sm_${sm}a" ]] || [ "${target//[^0-9]/}" -gt "$sm" ]; then
            note skipped "$name: written for $target"
        elif ! printf '%s\n' "$ptx" "$max_ptx" | sort -C -V; then
            note skipped "$name: needs a driver with PTX $ptx"
        else
            step "$name" "$patience" "${bittile[@]}" --json replay "$(dirname "$launch")"
        fi
    done
}

run_formats() {
    verify fp8-block-ue8m0-ragged
    verify ct-moe-mixtral-w5
}

run_torch() {
    if ! has_torch "pytest, safetensors"; then
        note skipped "torch: $python lacks pytest, safetensors or a torch that sees the GPU, or time ran out"
        return
    fi
    # The tests use torch's first GPU.
    local environment=(PYTHONPATH="$here/peers" PYTHONUNBUFFERED=1) visible index files
    if [[ $device =~ ^cuda:([0-9]+)$ ]]; then
        index=${BASH_REMATCH[1]}
        IFS=, read -ra visible <<<"${CUDA_VISIBLE_DEVICES:-}"
        environment+=(CUDA_VISIBLE_DEVICES="${visible[index]:-$index}")
    fi
    # The other files may import what only a checkout has.
    mapfile -t files < <(grep -l 'def test_on_a_gpu' "$here"/python/tests/test_*.py)
    step torch "$(share 25)" env "${environment[@]}" "$python" -m pytest -v -p no:cacheprovider -k on_a_gpu "${files[@]}"
}

# The sanitizers share what time is left. Having checked only some kernels by then is no failure.
run_sanitizer() {
    local sanitizer tool tools_left=3 must_finish=false
    sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
    for tool in memcheck racecheck synccheck; do
        if [ -z "$sanitizer" ]; then
            note skipped "$tool: compute-sanitizer is not installed"
            continue
        fi
        local failed_before=$failed
        checks "$tool" $(($(left) / tools_left--)) $((4 * patience)) \
            "$sanitizer" --tool "$tool" --error-exitcode 1 "${bittile[@]}" selftest --only "$only"
        # One that is cut short has no exit status, but has printed what it found.
        if [ "$failed" = "$failed_before" ] && grep -qs -E '^=+ +(at |Error: )' "$work/$tool.txt"; then
            note FAILED "$tool: found errors; see $tool.txt"
        fi
    done
}

start "$@"
# A T4 has no bf16.
dtype=()
[ "$sm" -ge 80 ] || dtype=(--dtype f16)
run_steps
