#!/usr/bin/env bash
# Builds the release for this machine's system into dist/: a wheel, an archive and their checksums.
# On macOS, set TOWLINE_NODE_PROGRAMS to a folder that node-programs.sh has filled on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$(release/tools.sh):$PATH
target=$(rustc --print host-tuple)
work=$(mktemp -d)
trap 'rm -rf "$work" LICENSE-THIRD-PARTY' EXIT

build=(maturin build --release --target "$target" --out "$work")
if [ "$(uname)" = Linux ]; then
  link=$PWD/target/$target/release/link-args
  # glibc 2.17, as in CentOS 7.
  build+=(--zig --compatibility manylinux2014 -- -Csave-temps -Cstrip=none --print "link-args=$link")
  export TOWLINE_NODE_PROGRAMS=$PWD/target/node-programs
  release/node-programs.sh "$TOWLINE_NODE_PROGRAMS"
fi
# maturin puts every LICENSE* into the wheel.
python3 release/licences.py "$target" >LICENSE-THIRD-PARTY
"${build[@]}"
if [ "$(uname)" = Linux ]; then
  release/lay_out.py "$link"
  # This compiles nothing, and packs the program as it now is.
  "${build[@]}"
fi

python3 -m zipfile --extract "$work"/*.whl "$work/wheel"
program=$(echo "$work"/wheel/*.data/scripts/towline)
chmod +x "$program"
name=towline-$("$program" --version | cut -d' ' -f2)-$target
mkdir -p "$work/$name/completions" dist
cp "$program" LICENSE LICENSE-THIRD-PARTY README.md CHANGELOG.md "$work/$name"
git ls-files -z docs examples deploy CONTRIBUTING.md | tar --null -T - -cf - | tar -C "$work/$name" -xf -
for shell in bash fish zsh; do "$program" completions $shell >"$work/$name/completions/towline.$shell"; done
python3 release/reference.py "$program" man >"$work/$name/towline.1"

(cd "$work" && tar -czf "$name.tar.gz" "$name" && shasum -a 256 -- *.whl *.tar.gz >"$name.sha256")
cp "$work"/*.{whl,tar.gz,sha256} dist
cat "dist/$name.sha256"
