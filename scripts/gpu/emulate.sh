#!/usr/bin/env bash
# Runs a command with an emulated GPU in place of the driver and NVRTC. Needs g++ and an x86-64 CPU with AVX2.
# It runs the kernels' real source, slowly, and finds wrong indexing and arithmetic, and missing waits for copies.
# With EMULATED_RACES=1 it is slower still, needs g++ 12, and also finds races in device memory.
#
# usage: scripts/gpu/emulate.sh target/debug/draftree doctor
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
sources=$root/tests/emulator
races=${EMULATED_RACES:-0}
# Modules built against another device.h must not be reused, so the folder is named for the emulator's source.
built=$root/target/emulator/$(cat "$0" "$sources"/* | sha256sum | cut -c1-12)-$races
mkdir -p "$built"
# A second run that starts during the build waits for it.
exec {lock}<"$built"
flock "$lock"
if [ ! -e "$built/libcuda.so" ]; then
    # Reading device.h takes longer than compiling a small module, so it is precompiled, with the modules' flags.
    # For -include, g++ reads device.h.gch in place of a device.h in the same folder.
    common=(-std=c++20 -mavx2 -mfma -mf16c -ffp-contract=off -fPIC)
    flags=("${common[@]}" -O1 -w -fno-gnu-unique)
    if ((races)); then
        flags+=(-fsanitize=thread --param tsan-distinguish-volatile=1 --param tsan-instrument-func-entry-exit=0)
        flags+=(-ftrivial-auto-var-init=pattern)
    fi
    g++ "${flags[@]}" "$sources/device.h" -o "$built/device.h.gch"
    g++ "${common[@]}" -O2 -shared -Wl,-Bsymbolic -DWATCHES_RACES="$races" -DMODULE_FLAGS="\"${flags[*]} -include '$built/device.h'\"" \
        -DCARD_TABLE="\"$root/src/backend/cuda/cards.csv\"" "$sources"/*.cpp -o "$built/libnvrtc.so.12"
    ln -sf libnvrtc.so.12 "$built/libnvrtc-builtins.so.12.9"
    ln -sf libnvrtc.so.12 "$built/libcuda.so"
fi
exec {lock}<&-
export LD_PRELOAD=$built/libcuda.so LD_LIBRARY_PATH=$built DRAFTREE_NVRTC=$built/libnvrtc.so.12 DRAFTREE_CACHE=$built/cache
exec "$@"
