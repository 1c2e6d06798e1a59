#!/usr/bin/env bash
# Builds dist/bittile-VERSION-ARCH-linux.tar.xz, which runs on Ubuntu 22.04 or later with only the NVIDIA driver.
# Run it through `make dist` or `make dist-aarch64`, which provide an LLVM.
set -euo pipefail
source "$(dirname "$0")/common.sh"
cd "$root"

newest_glibc=${NEWEST_GLIBC:-2.35}
max_bytes=30000000
llvm=${LLVM_SYS_221_PREFIX:?run this through make dist}

# Its own target folder, because switching LLVM in the usual one would relink everything there.
target=${CARGO_TARGET_DIR:-$root/target}/dist
# Selecting the Python package too gives the crates the features that they have in the wheel, so each is compiled once.
cargo build --target-dir "$target" --locked --release -p bittile-cli -p bittile-python --bin bittile

version=$(cargo pkgid -p bittile-cli)
machine=${CARGO_BUILD_TARGET:-$(uname -m)}
name=bittile-${version##*[@#]}-${machine%%-*}-linux
stage=dist/$name
rm -rf "$stage"
scripts/stage.sh "$stage"
mkdir "$stage/lib"
cp "$target/${CARGO_BUILD_TARGET:-}/release/bittile" "$stage/"

# The benchmark and the torch tests import the wheel's package from peers/. Unpacked, the wheel also compresses better.
scripts/wheel.sh "$stage/wheel"
python3 -m zipfile -e "$stage"/wheel/*.whl "$stage/peers"
rm -r "$stage/wheel"

# LLVM is linked statically. The libraries that it needs beside glibc travel in lib/.
carry_libraries() {
    local library
    for library in $(readelf -d "$1" | grep -oP 'NEEDED.*\[\K[^]]+' | grep -vE '^(ld-linux|lib(c|m|dl|rt|pthread)\.so)'); do
        [ ! -e "$stage/lib/$library" ] || continue
        [ -e "$llvm/lib/$library" ] || die "the archive would need $library, which it does not hold"
        "${STRIP:-strip}" -o "$stage/lib/$library" "$llvm/lib/$library"
        carry_libraries "$stage/lib/$library"
    done
}
"$venv/bin/patchelf" --set-rpath '$ORIGIN/lib' "$stage/bittile"
carry_libraries "$stage/bittile"

glibc=$(readelf -V "$stage/bittile" "$stage"/{lib/*,peers/bittile/*.so} | grep -oP 'Name: GLIBC_\K[0-9.]+' | sort -V | tail -n 1)
printf '%s\n' "$glibc" "$newest_glibc" | sort -C -V ||
    die "the archive would need glibc $glibc, but the limit is $newest_glibc; build on Debian 12 or Ubuntu 22.04"

# The large window finds the command's copy of LLVM again in the Python extension.
XZ_OPT=--lzma2=dict=128MiB tar -C dist --owner=0 --group=0 -cJf "$stage.tar.xz" "$name"
rm -r "$stage"
bytes=$(stat -c %s "$stage.tar.xz")
[ "$bytes" -lt "$max_bytes" ] || die "$stage.tar.xz has $bytes bytes; the limit is $max_bytes"
say "wrote $stage.tar.xz ($((bytes / 1000000)) MB, glibc $glibc or later)"
