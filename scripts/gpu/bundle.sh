#!/usr/bin/env bash
# Builds the binary and the end-to-end tests into a folder, for scripts/gpu/check.sh on a machine that has no cargo.
#
# usage: scripts/gpu/bundle.sh FOLDER
set -euo pipefail
mkdir -p "${1:?usage: $0 FOLDER}"
folder=$(realpath "$1")
cd "$(dirname "$0")/../.."

cargo test --release --locked --test e2e --no-run --message-format json-render-diagnostics |
    sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' |
    while read -r executable; do
        name=$(basename "$executable")
        cp "$executable" "$folder/${name%%-*}"
    done
ls -l "$folder/draftree" "$folder/e2e"
