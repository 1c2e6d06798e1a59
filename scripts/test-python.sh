#!/usr/bin/env bash
# Runs pytest on the Python package and the benchmark, with the extension and the test driver of the last dev build.
# Arguments go to pytest. PYTHON names another interpreter, such as one with a CUDA build of torch.
set -euo pipefail
source "$(dirname "$0")/common.sh"
cd "$root"

python=${PYTHON:-$(scripts/torch-env.sh)}
built=$(realpath "${CARGO_TARGET_DIR:-target}")/debug
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cp -r python/bittile "$work/"
ln -s "$built/libbittile_python.so" "$work/bittile/_native.abi3.so"
ln -s "$built/libtorch_ops.so" "$work/torch_ops.abi3.so"
export PYTHONPATH=$work${PYTHONPATH:+:$PYTHONPATH} BITTILE_CACHE_DIR=$work/kernels TORCHINDUCTOR_CACHE_DIR=$work/inductor
export BITTILE_TEST_DRIVER=$built/libbittile_test_driver.so
"$python" -m pytest "$@"
