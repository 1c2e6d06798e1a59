#!/usr/bin/env bash
# Writes rustdoc's JSON for each library crate of a workspace.
#
#   scripts/with-llvm.sh scripts/api-docs.sh WORKSPACE FOLDER
set -euo pipefail
source "$(dirname "$0")/common.sh"

output=$(realpath -m "$2")
cd "$1"
# The JSON is an unstable feature. Turning those on rebuilds dependencies, so they get a folder of their own.
export RUSTC_BOOTSTRAP=1 CARGO_TARGET_DIR=$cache/api-target CARGO_BUILD_BUILD_DIR=$cache/api-target CARGO_INCREMENTAL=0
export RUSTDOCFLAGS='-Z unstable-options --output-format json --document-hidden-items --cap-lints allow'
cargo clean --quiet --workspace
cargo doc --quiet --locked --lib --no-deps --document-private-items \
    --package=bittile{,-{compiler,formats,kernels,runtime,sim}}
mkdir -p "$output"
mv "$CARGO_TARGET_DIR"/doc/*.json "$output/"
