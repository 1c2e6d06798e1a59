#!/usr/bin/env bash
# Builds examples/torch_ops with maturin, and runs its model from the wheel, with torch but without bittile's own wheel.
set -euo pipefail
source "$(dirname "$0")/common.sh"

pip_install maturin==1.16.0
python=$("$root/scripts/torch-env.sh")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The model is tiny, so optimising the simulator would cost more than it saves.
"$venv/bin/maturin" build --locked --auditwheel skip --compatibility linux --out "$work" \
    --manifest-path "$root/examples/torch_ops/Cargo.toml" --config=profile.dev.package.bittile-{sim,formats}.opt-level=0
"$python" -m pip install -q --no-index --target "$work/installed" "$work"/torch_ops-*-abi3-*.whl
PYTHONPATH=$work/installed BITTILE_CACHE_DIR=$work/kernels TORCHINDUCTOR_CACHE_DIR=$work/inductor \
    "$python" "$root/examples/torch_ops/model.py"
