#!/usr/bin/env bash
# Installs what a release is built and checked with, and prints the folder to put on PATH.
# On Linux it needs Debian or Ubuntu.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/target/tools

if [ "$(uname)" = Linux ]; then
  packages=(gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
  [ "$(uname -m)" = x86_64 ] || packages=(gcc-x86-64-linux-gnu libc6-dev-amd64-cross)
  packages+=(valgrind)
  as_root=(sudo); [ "$EUID" != 0 ] || as_root=()
  dpkg -s "${packages[@]}" &>/dev/null || "${as_root[@]}" bash -c '. testbed/common.sh; apt_install "$@"' - "${packages[@]}"
  rustup -q target add {x86_64,aarch64}-unknown-linux-gnu aarch64-apple-darwin
fi >&2
if [ ! -x "$tools/bin/maturin" ]; then
  python3 -m venv "$tools"
  # Zig links against an old glibc, and compiles C for other systems.
  "$tools/bin/pip" -q install 'ziglang==0.17.*' 'cargo-zigbuild==0.24.*' 'maturin==1.17.*' >&2
fi
echo "$tools/bin"
