#!/usr/bin/env bash
# Runs a command with the test driver in place of NVIDIA's: with-test-driver.sh GPU COMMAND...
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Built as the tests build it, so that nothing is compiled twice.
(cd "$root" && scripts/with-llvm.sh cargo build --quiet --workspace --lib --example nf4)
built=$(realpath "${CARGO_TARGET_DIR:-$root/target}")/debug
mkdir -p "$built/driver"
for name in libcuda.so libcuda.so.1; do ln -sf ../libbittile_test_driver.so "$built/driver/$name"; done
export LD_LIBRARY_PATH=$built/driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} BITTILE_TEST_DRIVER_GPU=$1
shift
exec "$@"
