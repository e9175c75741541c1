# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the top of the checkout.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."
PATH=$PATH:/usr/sbin:/sbin

step() {
    printf '\n== %s\n' "$*"
}

die() {
    echo "${0##*/}: $*" >&2
    exit 1
}

as_root() {
    if ((EUID == 0)); then
        "$@"
    else
        command -v sudo >/dev/null || die "sudo is missing; run this as root: $*"
        sudo "$@"
    fi
}

# configure DIRECTORY [MESON_OPTION...]
configure() {
    local directory=$1
    shift
    if [[ ! -f $directory/build.ninja ]]; then
        meson setup "$directory" "$@"
    elif (($#)); then
        meson configure "$directory" "$@"
    fi
}

# build DIRECTORY [MESON_OPTION...]
build() {
    configure "$@"
    ninja -C "$1" -j "$(nproc)"
}

# Builds without the tests, installs into build/prefix and puts that on PATH.
install_locally() {
    build build --prefix "$PWD/build/prefix"
    meson install -C build --no-rebuild --quiet
    PATH=$PWD/build/prefix/bin:$PATH
}

# Runs a command in a network namespace that has only loopback, because the stock test programs
# listen on every address.
isolated() {
    local unshare=(unshare --net) drop=()
    if ((EUID != 0)); then
        unshare+=(--map-current-user --keep-caps)
        drop=(setpriv --inh-caps=-all --ambient-caps=-all)
    fi
    if "${unshare[@]}" ip link set lo up 2>/dev/null; then
        "${unshare[@]}" sh -c 'ip link set lo up && exec "$@"' sh "${drop[@]}" "$@"
    else
        echo "${0##*/}: cannot make a network namespace; test servers will listen on this host" >&2
        "$@"
    fi
}
