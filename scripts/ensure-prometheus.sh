#!/bin/sh
# Usage: ensure-prometheus.sh VENV
# Unless Prometheus is on PATH, unpacks Debian's package into VENV. Needs no service; without it, its tests skip.
set -eu
venv=$1

has() { command -v "$1" >/dev/null; }

from_apt() (
    has apt-get && mkdir -p "$venv/prometheus" && cd "$venv/prometheus" || exit 1
    [ "$(id -u)" != 0 ] || apt-get update -qq || exit 1
    apt-get download -qq prometheus || exit 1
    apt-get download -qq promtool 2>/dev/null || true  # a package of its own in later releases
    for package in ./*.deb; do dpkg-deb --extract "$package" . && rm "$package" || exit 1; done
    ln -sf "$PWD/usr/bin/prometheus" "$PWD/usr/bin/promtool" "$venv/bin/"
)

has prometheus && has promtool && exit 0
from_apt || echo "Could not get Prometheus with apt. Put prometheus and promtool on PATH to test the monitoring." >&2
