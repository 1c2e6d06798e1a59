#!/usr/bin/env bash
# Checks bittile on a real GPU, from the unpacked archive: hardware-check.sh [DEVICE [REPORT_FOLDER]]
#
# Runs the selftest, replays each corpus case that the GPU and its driver support, and repeats the selftest under
# compute-sanitizer where that is installed. A failed step does not stop the others. Exits 1 if any failed.
set -uo pipefail

here=$(cd "$(dirname "$0")" && pwd)
device=${1:-cuda}
reports=${2:-bittile-report}
bittile=("$here/bittile" --device "$device")
passed=0 failed=0 skipped=0

note() { printf '%-8s %s\n' "$1" "$2" | tee -a "$reports/summary.txt"; }

skip() {
    note skipped "$1"
    skipped=$((skipped + 1))
}

# step NAME OUTPUT_SUFFIX COMMAND...
step() {
    local name=$1 output=$reports/$1.$2
    shift 2
    if "$@" >"$output" 2>"$reports/$name.stderr"; then
        note ok "$name"
        passed=$((passed + 1))
    else
        note FAILED "$name: see $output and $reports/$name.stderr"
        failed=$((failed + 1))
    fi
}

# The first string value of a key in a JSON file. A GPU host may have neither jq nor Python.
field() { grep -oP "\"$2\": *\"\\K[^\"]*" "$1" | head -n 1; }

mkdir -p "$reports" && : >"$reports/summary.txt" || exit 1
"${bittile[@]}" --json doctor >"$reports/doctor.json" || exit 1
sm=$(field "$reports/doctor.json" compute_capability | tr -d .)
max_ptx=$(field "$reports/doctor.json" max_ptx_version)
note device "$(field "$reports/doctor.json" name), sm_$sm, PTX up to $max_ptx"

step selftest json "${bittile[@]}" --json selftest

for launch in "$here"/ptx-corpus/*/launch.json; do
    folder=$(dirname "$launch")
    name=$(basename "$folder")
    target=$(field "$launch" target)
    ptx=$(field "$launch" ptx_version)
    # Code for an `a` target runs on that architecture alone; other code also runs on later ones.
    if [[ $target == *a && $target != "sm_${sm}a" ]] || [ "${target//[^0-9]/}" -gt "$sm" ]; then
        skip "$name: written for $target"
    elif ! printf '%s\n' "$ptx" "$max_ptx" | sort -C -V; then
        skip "$name: needs a driver with PTX $ptx"
    else
        step "$name" json "${bittile[@]}" --json replay "$folder"
    fi
done

sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)
for tool in memcheck racecheck synccheck; do
    if [ -n "$sanitizer" ]; then
        step "$tool" txt "$sanitizer" --tool "$tool" --error-exitcode 1 "${bittile[@]}" selftest
    else
        skip "$tool: compute-sanitizer is not installed"
    fi
done

note total "$passed passed, $failed failed, $skipped skipped; the reports are in $reports"
[ "$failed" = 0 ]
