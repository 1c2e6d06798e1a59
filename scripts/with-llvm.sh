#!/usr/bin/env bash
# Runs a command where cargo can link LLVM 22, installing it first if need be.
#
#   scripts/with-llvm.sh cargo test               apt's LLVM where apt has it, else conda-forge's
#   scripts/with-llvm.sh --portable COMMAND...    always conda-forge's, which asks for an older glibc
#
# An LLVM of your own is used as it is when LLVM_SYS_221_PREFIX names it.
set -euo pipefail
source "$(dirname "$0")/common.sh"

apt_packages=(llvm-22-dev libpolly-22-dev libzstd-dev zlib1g-dev libxml2-dev libffi-dev)
conda_packages=(llvmdev=22 zlib zstd libxml2-devel)
conda_prefix=$cache/llvm
conda_stamp=$conda_prefix/.bittile-packages

conda_installed() { [ "$(cat "$conda_stamp" 2>/dev/null)" = "${conda_packages[*]}" ]; }

apt_has_llvm() {
    command -v apt-get >/dev/null && apt_update && apt-cache show llvm-22-dev >/dev/null 2>&1
}

use_conda() {
    if ! conda_installed; then
        pip_install py-rattler==0.28.0
        say "installing from conda-forge into $conda_prefix: ${conda_packages[*]}"
        "$venv/bin/python" "$root/scripts/conda_install.py" "$conda_prefix" "${conda_packages[@]}"
        echo "${conda_packages[*]}" >"$conda_stamp"
    fi
    export LLVM_SYS_221_PREFIX=$conda_prefix
}

command -v c++ >/dev/null || apt_install g++

if [ "${1:-}" = --portable ]; then
    shift
    use_conda
elif [ -n "${LLVM_SYS_221_PREFIX:-}" ] || apt_installed "${apt_packages[@]}"; then
    :
elif ! conda_installed && apt_has_llvm; then
    apt_install "${apt_packages[@]}"
else
    use_conda
    # This LLVM needs the C++ runtime that came with it, which is newer than the system's.
    export RUSTFLAGS="${RUSTFLAGS:-} -C link-arg=-Wl,-rpath,$conda_prefix/lib"
    export RUSTDOCFLAGS="${RUSTDOCFLAGS:-} -C link-arg=-Wl,-rpath,$conda_prefix/lib"
fi
exec "$@"
