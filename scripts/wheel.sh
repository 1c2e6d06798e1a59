#!/usr/bin/env bash
# Builds the Python wheel into a folder: wheel.sh FOLDER. Run it through `make wheel`, which provides conda-forge's LLVM.
set -euo pipefail
source "$(dirname "$0")/common.sh"

llvm=${LLVM_SYS_221_PREFIX:?run this through make wheel}
pip_install maturin==1.16.0 patchelf==0.17.2.4

target=${CARGO_TARGET_DIR:-$root/target}/dist

# maturin repairs the extension in place, and through a hard link cargo's own copy too. That copy then names libraries
# that exist only inside a wheel, so it has to be linked afresh.
rm -f "$target/${CARGO_BUILD_TARGET:-}"/release/{,deps/}libbittile_python.so

# LLVM is linked statically. maturin copies in the libraries that it needs and a manylinux system may lack.
PATH=$PATH:$venv/bin LD_LIBRARY_PATH=$llvm/lib "$venv/bin/maturin" build --locked --release --auditwheel repair \
    --manifest-path "$root/python/Cargo.toml" --target-dir "$target" --out "$1"
