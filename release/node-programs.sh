#!/usr/bin/env bash
# Builds static node programs into a folder, for TOWLINE_NODE_PROGRAMS. Needs Linux, and what tools.sh installs.
# usage: node-programs.sh FOLDER [ARCHITECTURE...]
set -euo pipefail
mkdir -p "${1:?name a folder}"
folder=$(realpath "$1")
shift
[ $# -gt 0 ] || set -- x86_64 aarch64
cd "$(dirname "$0")/.."
profile=${TOWLINE_NODE_PROFILE:-node}

for architecture; do
  target=$architecture-unknown-linux-gnu
  # A linker for this machine's own target would also be that of build scripts, and have all of them built again.
  linker=()
  [ "$architecture" = "$(uname -m)" ] || linker=(--config "target.$target.linker='$architecture-linux-gnu-gcc'")
  # As crates/towline/build.rs does it, and in its folder.
  CARGO_ENCODED_RUSTFLAGS=-Ctarget-feature=+crt-static \
    cargo build --locked --profile "$profile" --package=towline-node --features towline-files/ring \
    --target "$target" "${linker[@]}" --target-dir target/node-program
  cp -p "target/node-program/$target/$profile/towline-node" "$folder/towline-node-$architecture"
done
