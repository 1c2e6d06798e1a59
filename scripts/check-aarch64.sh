#!/usr/bin/env bash
# Runs a layer with the command and with the Python package of a cross-built archive, under qemu:
# with-aarch64.sh check-aarch64.sh ARCHIVE
set -euo pipefail
source "$(dirname "$0")/common.sh"

sysroot=${QEMU_LD_PREFIX:?run this through scripts/with-aarch64.sh}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -C "$work" -xf "$1"
cd "$work"/bittile-*
# As on Grace hosts, where a library that is laid out for smaller pages does not load.
export QEMU_PAGESIZE=65536

say "the archive's command"
BITTILE_CACHE_DIR=$work/cache qemu-aarch64 ./bittile verify checkpoints/ct-w4-sym-g128 --device sim:gh200 --m 8
# The simulator's products have a form of their own on x86-64, and this case allows no error.
qemu-aarch64 ./bittile replay ptx-corpus/sm100_w4a16_tmem

say "the wheel's command"
BITTILE_CACHE_DIR=$work/other-cache PYTHONHOME=$sysroot/usr PYTHONPATH=peers \
    qemu-aarch64 "$sysroot/usr/bin/python3" -m bittile verify checkpoints/ct-w4-sym-g128 --device sim:gb10 --m 8
