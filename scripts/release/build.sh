#!/usr/bin/env bash
# Builds a wheel and a plain archive that run on any Linux with glibc 2.28 or later. It publishes nothing.
#
# usage: scripts/release/build.sh [FOLDER]      FOLDER is dist by default
#
# It needs Rust and Python. maturin and zig, which links against the older glibc, are installed under target/.
set -euo pipefail
root=$(realpath "$(dirname "$0")/../..")
out=$(realpath -m "${1:-$root/dist}")
cd "$root"

tools="${CARGO_TARGET_DIR:-$root/target}/release-tools"
python3 -m venv "$tools"
"$tools/bin/python" -m pip install --quiet --requirement scripts/release/requirements.txt

stage=$(mktemp -d)
trap 'rm -r "$stage"' EXIT
PATH="$tools/bin:$PATH" maturin build --release --locked --zig --compatibility manylinux_2_28 --out "$stage"

# The archive takes its binary from the wheel, so that the two cannot differ.
wheel=$(echo "$stage"/draftree-*.whl)
python3 -m zipfile --extract "$wheel" "$stage/wheel"
name="$(basename "$wheel" | cut -d- -f1,2)-linux-$(uname -m)"
install -D "$stage"/wheel/draftree-*.data/scripts/draftree "$stage/$name/draftree"
cp -r README.md CHANGELOG.md LICENSE-* docs "$stage/$name"
tar --create --gzip --owner=0 --group=0 --file "$stage/$name.tar.gz" --directory "$stage" "$name"

mkdir -p "$out"
cp "$wheel" "$stage/$name.tar.gz" "$out"
cd "$out"
sha256sum "$(basename "$wheel")" "$name.tar.gz" | tee SHA256SUMS
