#!/usr/bin/env bash
# Runs both scripts of an archive against the test driver, outside the checkout: check-dist.sh ARCHIVE
set -euo pipefail
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -C "$work" -xf "$1"
unpacked=$(echo "$work"/bittile-*)
PYTHON=$("$root/scripts/torch-env.sh")
export PYTHON BITTILE_CACHE_DIR=$work/cache
unset PYTHONPATH

say "the hardware check and the timings, on the test driver"
# Some of the corpus's kernels lack a fence, which a GPU would let pass.
export BITTILE_TEST_DRIVER_HAZARDS=false
"$root/scripts/with-test-driver.sh" h100 "$unpacked/hardware-check.sh" cuda "$work/check"
"$root/scripts/with-test-driver.sh" h100 "$unpacked/timings.sh" cuda "$work/timings"

say "their Python steps, on the simulator"
"$unpacked/hardware-check.sh" --steps torch sim:h100 "$work/torch"
"$unpacked/timings.sh" --steps peers sim:h100 "$work/peers"
grep -q '^ok.* torch$' "$work/torch/summary.txt" && grep -q '^ok.* peers$' "$work/peers/summary.txt" ||
    die "a Python step was skipped"
