#!/usr/bin/env bash
# Exports a bundle, then runs checkpoints from it with a build that has neither LLVM nor the simulator.
# The test driver stands in for the GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

built=$(realpath -m "${CARGO_TARGET_DIR:-target}")/debug
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
checkpoints=(tests/data/checkpoints/{ct-w3-asym-g64-actorder,ct-w8a8-static-asym,ct-moe-mixtral-w5})

cargo build -p bittile-cli --no-default-features
cp "$built/bittile" "$work/server"
# Built as the tests build it, so that nothing is compiled twice.
scripts/with-llvm.sh cargo build --workspace --lib --bins --example nf4
for checkpoint in "${checkpoints[@]}"; do
    BITTILE_CACHE_DIR=$work/maker-cache "$built/bittile" cache export "$checkpoint" --gpu h100 --m 8 \
        --output "$work/bundle" --append
done
cp "$built/libbittile_test_driver.so" "$work/libcuda.so.1"
ln -s libcuda.so.1 "$work/libcuda.so"

export LD_LIBRARY_PATH=$work BITTILE_TEST_DRIVER_GPU=h100 BITTILE_CACHE_DIR=$work/server-cache
for checkpoint in "${checkpoints[@]}"; do
    "$work/server" verify "$checkpoint" --bundle "$work/bundle"
done
# Later releases must run what the first one exported, for the first two checkpoints. Never export this file again.
for checkpoint in "${checkpoints[@]:0:2}"; do
    "$work/server" verify "$checkpoint" --bundle tests/data/format-1.bundle
done
frozen=tests/data/release-0.1
grep -v '^#' $frozen/cases.txt | while read -r gpu checkpoint options; do
    # shellcheck disable=SC2086
    BITTILE_TEST_DRIVER_GPU=$gpu "$work/server" verify "tests/data/$checkpoint" $options --bundle "$frozen/$gpu.bundle" |
        tail -n 1
done
# Nor this one, the first of format 2, which holds these two exports for the B200.
verify_format_2() { BITTILE_TEST_DRIVER_GPU=b200 "$work/server" verify "$@" --bundle tests/data/format-2.bundle | tail -n 1; }
verify_format_2 tests/data/checkpoints/fp8-block-ue8m0-ragged --m 8
verify_format_2 tests/data/checkpoints/ct-moe-mixtral-w5 --m 300 --dtype f16
if refusal=$("$work/server" verify tests/data/checkpoints/ct-w4-sym-g128 --bundle "$work/bundle" 2>&1); then
    die "a layer ran that the bundle does not hold"
fi
grep -q 'bittile cache export' <<<"$refusal" || die "the refusal does not name the way out: $refusal"
