#!/usr/bin/env bash
# Runs pytest in the engines' environment, on the last dev build. Arguments go to pytest. Without any, it runs each
# file of python/tests/engines in a process of its own, since every engine patches torch and transformers.
set -euo pipefail
source "$(dirname "$0")/common.sh"
cd "$root"

PYTHON=$(scripts/engines-env.sh)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$PYTHON" python/tests/engines/entry_points.py "$work"

# The engines' modules take many times longer to compile than to load.
unset PYTHONDONTWRITEBYTECODE
export PYTHON PYTHONPATH=$work:$root/python/tests/engines VLLM_CACHE_ROOT=$work/vllm SGLANG_CACHE_DIR=$work/sglang
# Nothing leaves loopback. Without an address, an engine finds its own by opening a socket towards a public one.
export VLLM_HOST_IP=127.0.0.1 SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
export HF_HUB_OFFLINE=1 VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 VLLM_DISABLED_KERNELS=CPUWNA16LinearKernel

if [ $# = 0 ]; then
    printf '%s\n' python/tests/engines/test_*.py | xargs --max-procs=2 --max-args=1 scripts/test-python.sh -q
else
    scripts/test-python.sh "$@"
fi
