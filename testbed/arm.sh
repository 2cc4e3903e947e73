#!/usr/bin/env bash
# The node program for aarch64, and a qemu that runs it on another machine. Needs root.
set -euo pipefail
# shellcheck source=testbed/common.sh
. "$(dirname "$0")/common.sh"
D=$TESTBED_DIR/arm
RELEASE=$(dirname "$0")/../release

install() {
  "$RELEASE/tools.sh" >/dev/null
  apt_install mmdebstrap
  [ ! -x "$D/qemu-aarch64" ] || return 0
  # Debian 12's own cannot make a process a subreaper. This one is static, and unpacking it registers nothing.
  rm -rf "$D"; mkdir -p "$D"
  unpack_from trixie "$D/root" qemu-user
  mv "$D/root/usr/bin/qemu-aarch64" "$D"
  rm -rf "$D/root"
}

up() {
  install
  export TOWLINE_NODE_PROFILE=node-dev
  # Debug builds embed the first one too. The other runs one test, which does not repay optimising it.
  "$RELEASE/node-programs.sh" "$D/programs" x86_64
  CARGO_PROFILE_NODE_DEV_OPT_LEVEL=0 "$RELEASE/node-programs.sh" "$D/programs" aarch64
}
down() { rm -rf "$D/programs"; }
check() { { "$D/qemu-aarch64" "$D/programs/towline-node-aarch64" 2>&1 || :; } | grep -q towline-node: && echo "arm: ok"; }
exports() { printf 'export TESTBED_ARM=%q\n' "$D"; }

dispatch "$@"
