#!/usr/bin/env bash
# Installs the last commit in each way that a Rust user would, outside the checkout, and runs a quantized GEMM with it.
set -euo pipefail
source "$(dirname "$0")/common.sh"

url=file://$root
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=$cache/installs-target CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=false
export BITTILE_CACHE_DIR=$work/cache
cd "$work"
git clone --quiet "$url" source

say "cargo install --git"
install=(cargo install --quiet --git "$url" bittile-cli --locked --debug --root installed)
"${install[@]}"
installed/bin/bittile verify source/tests/data/checkpoints/ct-w4-sym-g128

say "an example in the help of each command"
has_example() {
    local help command
    help=$(installed/bin/bittile "$@" --help)
    grep -q "^  bittile $*" <<<"$help" || die "\`bittile $* --help\` has no example"
    for command in $(sed -n '/^Commands:/,/^$/s/^  \([a-z-]\+\).*/\1/p' <<<"$help"); do
        [ "$command" = help ] || has_example "$@" "$command"
    done
}
has_example

say "the same without LLVM, from an empty target folder"
if refusal=$(LLVM_SYS_221_PREFIX=$work/none CARGO_TARGET_DIR=$work/empty "${install[@]}" --force 2>&1); then
    die "it built"
fi
grep 'apt install llvm-22-dev' <<<"$refusal" || die "the failure does not say how to get LLVM: $refusal"

# run_user_crate DEPENDENCY [PATCHES]: a new crate, with one dependency and a kernel of its own.
run_user_crate() {
    rm -rf user
    cargo new --quiet --vcs none user
    printf 'bittile = %s\n%s\n' "$1" "${2:-}" >>user/Cargo.toml
    cp source/examples/swiglu.rs user/src/main.rs
    cargo run --quiet --manifest-path user/Cargo.toml
}

say "a crate that depends on the git URL"
run_user_crate "{ git = \"$url\" }"

say "a crate that depends on what cargo package gives"
cargo package --quiet --manifest-path source/Cargo.toml --workspace --no-verify --target-dir packaged
patches='[patch.crates-io]'
for archive in packaged/package/*.crate; do
    [ "$(stat -c %s "$archive")" -lt 10000000 ] || die "$archive is over the 10 MB that a registry takes"
    # Fresh file times, or cargo could take an earlier run's build for this one's.
    tar --extract --touch --file "$archive"
    folder=$(basename "$archive" .crate)
    patches+=$'\n'"${folder%-*} = { path = \"../$folder\" }"
done
run_user_crate '"*"' "$patches"
