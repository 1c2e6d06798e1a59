#!/usr/bin/env bash
# Runs a command where cargo cross-builds for aarch64, and runs what it built under qemu: with-aarch64.sh COMMAND...
# It needs Debian 12, which has Rust's library and LLVM for that architecture. Those are unpacked in the cache directory.
set -euo pipefail
source "$(dirname "$0")/common.sh"

sysroot=$cache/aarch64
stamp=$sysroot/.bittile-packages
libraries=$sysroot/usr/lib/aarch64-linux-gnu

apt_install g++ g++-aarch64-linux-gnu qemu-user rustc-web
# A compiler reads only the standard library of its own build.
rust=$(dpkg-query -W -f '${Version}' rustc-web)
packages=("libstd-rust-web-dev=$rust" llvm-22-dev libpolly-22-dev libzstd-dev zlib1g-dev libxml2-dev libffi-dev python3)

# An apt with a state of its own, so that the machine's gains no architecture.
unpack() {
    local state=$sysroot/.apt package
    local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "Dir::Cache=$state"
        -o "Dir::State::Lists=$state/lists" -o "Dir::State::status=$state/status")
    say "unpacking Debian's arm64 packages into $sysroot: ${packages[*]}"
    rm -rf "$sysroot"
    mkdir -p "$state"/{lists,archives}/partial
    touch "$state/status"
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends -y "${packages[@]}"
    for package in "$state"/archives/*.deb; do dpkg-deb -x "$package" "$sysroot"; done
    rm -r "$state"

    # Only these are offered to the linker and to the archive, so that the result needs no more than the C++ runtime.
    mkdir -p "$sysroot/cross/"{bin,lib}
    ln -s "$libraries"/lib{z,zstd,xml2,ffi}.a "$libraries/libstdc++.so.6" "$sysroot/lib/aarch64-linux-gnu/libgcc_s.so.1" \
        "$sysroot/cross/lib/"
    # LLVM's solver is not linked in, and is named by a path on the other machine.
    cat >"$sysroot/cross/bin/llvm-config" <<'SCRIPT'
#!/usr/bin/env bash
set -o pipefail
sysroot=$(realpath "$(dirname "$0")/../..")
qemu-aarch64 -L "$sysroot" "$sysroot/usr/lib/llvm-22/bin/llvm-config" "$@" | sed 's| [^ ]*/libz3\.so||'
SCRIPT
    chmod +x "$sysroot/cross/bin/llvm-config"
    echo "${packages[*]}" >"$stamp"
}

[ "$(cat "$stamp" 2>/dev/null)" = "${packages[*]}" ] || unpack

export RUSTC=/usr/bin/rustc CARGO_BUILD_TARGET=aarch64-unknown-linux-gnu
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUSTFLAGS="--sysroot $sysroot/usr -L native=$sysroot/cross/lib"
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER=qemu-aarch64 QEMU_LD_PREFIX=$sysroot
export LLVM_SYS_221_PREFIX=$sysroot/cross STRIP=aarch64-linux-gnu-strip
# Debian 12's LLVM asks for it.
export NEWEST_GLIBC=2.36
exec "$@"
