# Shared by the set-up scripts: where downloads are kept, and how packages are installed. Source it from bash.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-${HOME:-$root/.tools}/.cache}/bittile
venv=$cache/venv

say() { echo "bittile: $*" >&2; }

die() {
    say "$*"
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_installed() {
    local package
    for package; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || return 1
    done
}

# Refreshes the package lists, once per script: a fresh machine has none.
apt_update() {
    [ -z "${apt_updated:-}" ] || return 0
    say "updating apt's package lists"
    as_root apt-get update -qq >&2
    apt_updated=1
}

apt_install() {
    apt_installed "$@" && return
    command -v apt-get >/dev/null || die "install the equivalents of these Debian packages: $*"
    apt_update
    say "installing from apt: $*"
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "$@" >&2
}

# Installs pinned `name==version` requirements in the shared virtual environment, unless they are there already.
pip_install() {
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv ca-certificates
        python3 -m venv --clear "$venv"
    fi
    local missing
    missing=$(printf '%s\n' "$@" | grep -vixF "$("$venv/bin/python" -m pip freeze --all)") || return 0
    say "installing from PyPI into $venv:" $missing
    "$venv/bin/python" -m pip install -q --disable-pip-version-check ${pip_options:-} $missing >&2
}
