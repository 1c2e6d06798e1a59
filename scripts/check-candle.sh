#!/usr/bin/env bash
# Lints and tests candle/ and examples/generate, CUDA side included, with neither a GPU nor a CUDA toolkit.
#
# candle's CUDA build gets a stand-in toolkit: an nvcc that writes empty files, and libraries whose functions do nothing.
# So candle's own kernels cannot run, but its streams and buffers are real cudarc ones, on the test driver.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
manifest=(--manifest-path candle/Cargo.toml)
# The models here are tiny, so optimising the simulator would cost more than it saves.
build=("${manifest[@]}" --workspace --no-default-features --profile quick
    --config=profile.quick.package.bittile-{sim,formats}.opt-level=0)
toolkit=$CARGO_TARGET_DIR/quick/stand-in-cuda

cargo fmt "${manifest[@]}" -p bittile-candle -p generate --check
if cargo tree "${manifest[@]}" --workspace --prefix none | grep '^candle-kernels '; then
    die "the default features turn on candle's CUDA build"
fi
cargo clippy "${build[@]}" --all-targets --test logits -- -D warnings

mkdir -p "$toolkit"/{bin,lib64}
cat >"$toolkit/bin/nvcc" <<'END'
#!/usr/bin/env bash
while [ $# -gt 0 ]; do
    case $1 in
    -o) echo '!<arch>' >"$2" ;;
    --output-directory) : >"$2/$(basename "${!#}" .cu).ptx" ;;
    esac
    shift
done
END
chmod +x "$toolkit/bin/nvcc"

cudarc=$(cargo metadata "${manifest[@]}" --format-version 1 | grep -oP '"manifest_path":"\K[^"]*/cudarc-[^/]*')
# stubs LIBRARY STATUS: C for each of its functions.
stubs() { grep -ohP '^ *pub (unsafe )?fn \Kcu(?!lib)\w+' "$cudarc/src/$1/sys/mod.rs" | sort -u | sed "s/.*/int &() { return $2; }/"; }
library() { cc -shared -fPIC -w -x c - -o "$toolkit/lib64/lib$1.so"; }
# Tests put the test driver in the place of libcuda.so. What that lacks is then found in cuBLAS, as "not supported".
stubs driver 801 | library cuda
{ stubs driver 801 && stubs cublas 0 && stubs curand 0; } | library cublas
for empty in cublasLt cudart curand nvrtc; do library $empty </dev/null; done

export NVCC=$toolkit/bin/nvcc CUDA_HOME=$toolkit CUDA_COMPUTE_CAP=80 CUDARC_CUDA_VERSION=12040
export LD_LIBRARY_PATH=$toolkit/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
cargo test "${build[@]}" --features cuda "$@"
cargo clippy "${build[@]}" --features cuda --all-targets -- -D warnings
