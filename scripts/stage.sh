#!/usr/bin/env bash
# Copies everything of the archive that needs no building into a folder: stage.sh FOLDER
set -euo pipefail
mkdir -p "$1"
stage=$(realpath "$1")
cd "$(dirname "$0")/.."
source scripts/common.sh
command -v xz >/dev/null || apt_install xz-utils

cp -r scripts/{hardware-check,timings,serving,supervise}.sh README.md docs LICENSE-* tests/data/ptx-corpus "$stage/"
tar -C "$stage/ptx-corpus" --no-same-owner -xf tests/data/ptx-corpus-more.tar.xz
mkdir -p "$stage/checkpoints"
cp -r tests/data/checkpoints/{README.md,ct-w4-sym-g128,fp8-block-ue8m0-ragged,ct-moe-mixtral-w5} "$stage/checkpoints/"
rm "$stage"/checkpoints/*/expected.safetensors
tar -c --exclude=__pycache__ --exclude=peers/tests --exclude=python/tests/engines bench peers python/tests | tar -x -C "$stage"
