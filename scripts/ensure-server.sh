#!/bin/sh
# Usage: ensure-server.sh VENV
# Unless a server of version 7 or newer is on PATH, installs one and links it into VENV/bin. Starts no service.
set -eu
venv=$1

has() { command -v "$1" >/dev/null; }
usable() { "$1" --version 2>/dev/null | grep -Eq ' v=([7-9]|[1-9][0-9])\.'; }
as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

from_apt() {
    has apt-get && as_root apt-get update -qq || return 1
    apt-cache policy redis-tools | grep -Eq 'Candidate: ([0-9]+:)?([7-9]|[1-9][0-9])\.' || return 1
    # The redis-server package adds only a service and a link to this program, which goes by its name.
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-tools &&
        ln -sf /usr/bin/redis-check-rdb "$venv/bin/redis-server" &&
        ln -sf /usr/bin/redis-cli /usr/bin/redis-benchmark "$venv/bin/"
}

from_homebrew() {
    has brew && brew install redis && ln -sf "$(brew --prefix redis)"/bin/redis-* "$venv/bin/"
}

from_conda_forge() {
    conda=$(command -v micromamba || command -v mamba || command -v conda) &&
        "$conda" create -y -p "$venv/redis" --override-channels -c conda-forge 'redis-server>=7' &&
        ln -sf "$venv"/redis/bin/redis-* "$venv/bin/"
}

if [ -n "${RREPLAY_TEST_SERVER:-}" ] || usable "$(command -v redis-server || command -v valkey-server)"; then
    exit 0
fi
echo "No redis-server or valkey-server of version 7 or newer is on PATH. Installing one; no service will run."
{ from_apt || from_homebrew || from_conda_forge; } && usable "$venv/bin/redis-server" && exit 0
echo "Could not install Redis with apt, Homebrew or conda. Put redis-server 7 or newer on PATH and run again." >&2
exit 1
