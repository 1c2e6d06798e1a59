#!/usr/bin/env bash
# Installs what the tests and the linters run, and links it into .tools/bin. Users of bittile need none of it.
set -euo pipefail
source "$(dirname "$0")/common.sh"

# Instruction counts depend on the version of ptxas. Its wheel's dependencies are the C++ compiler, which is not needed.
pip_options=--no-deps pip_install nvidia-cuda-nvcc==13.0.88 nvidia-cuda-cuobjdump==13.2.86 nvidia-cuda-nvdisasm==13.2.86
pip_install ruff==0.17.8 mypy==2.5.0

mkdir -p "$root/.tools/bin"
ln -sf "$venv"/lib/python3*/site-packages/nvidia/cu13/bin/{ptxas,cuobjdump,nvdisasm} "$venv"/bin/{ruff,mypy} \
    "$root/.tools/bin/"
