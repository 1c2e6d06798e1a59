#!/usr/bin/env bash
# Installs a wheel in fresh virtual environments outside the checkout, and runs a checkpoint's layer: with the command
# where there is nothing else, then from Python where there is torch. Usage: check-wheel.sh [WHEEL], which builds one
# unless it is given.
set -euo pipefail
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
if [ $# = 0 ]; then "$root/scripts/with-llvm.sh" --portable "$root/scripts/wheel.sh" "$work"; else cp "$1" "$work/"; fi
cp -r "$root/tests/data/checkpoints/ct-w4-sym-g128" "$work/checkpoint"
with_torch=$("$root/scripts/torch-env.sh")
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH
export BITTILE_CACHE_DIR=$work/cache

say "the wheel's command"
python3 -m venv bare
bare/bin/pip install -q --no-index ./bittile-*-abi3-*.whl
bare/bin/bittile verify checkpoint
if ldd bare/lib/*/site-packages/bittile/_native.abi3.so | grep -F -e libLLVM -e "$cache"; then
    die "the wheel needs the libraries above from the machine that built it"
fi
ls bare/lib/*/site-packages/bittile/{py.typed,_native.pyi} >/dev/null

say "the wheel under torch.compile"
"$with_torch" -m venv --system-site-packages torch
torch/bin/pip install -q --no-index ./bittile-*-abi3-*.whl
BITTILE_CACHE_DIR=$work/other-cache torch/bin/python - <<'PYTHON'
import torch
from safetensors.torch import load_file

import bittile

name, expected = bittile.Checkpoint("checkpoint").layer_names()[0], load_file("checkpoint/expected.safetensors")
linear = bittile.Linear.from_checkpoint("checkpoint", name)
y = torch.compile(linear, fullgraph=True)(expected[f"{name}.input"].to(linear.dtype))
error = (y - expected[f"{name}.output"]).norm() / expected[f"{name}.output"].norm()
print(f"{linear}: relative error {error:.1e}")
assert error < 4e-3
PYTHON
