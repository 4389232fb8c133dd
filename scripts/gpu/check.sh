#!/usr/bin/env bash
# The checks that CI cannot run: doctor, the end-to-end tests on cuda:0, the tests of exactness on the kernels of older
# cards and as cards of the table, and compute-sanitizer. Needs no cargo.
#
# usage: scripts/gpu/check.sh FOLDER [doctor] [tests] [variants] [cards] [sanitizer]
#
# FOLDER is what scripts/gpu/bundle.sh wrote. Set DRAFTREE_TEST_27B to the folder that scripts/synthetic/write_27b.py
# wrote, and DRAFTREE_TEST_SMOLLM2 to smollm2-135m or its GGUF, to include the tests of those models.
# DRAFTREE_TEST_TINY adds the drafts that tests/fixtures has no room for. DRAFTREE_TEST_VARIANTS lists the kernels to test,
# and DRAFTREE_TEST_CARDS the cards of the table that the GPU stands in for.
set -uo pipefail
folder=$(realpath "${1:?usage: $0 FOLDER [doctor] [tests] [variants] [cards] [sanitizer]}")
shift
cd "$(dirname "$0")/../.." || exit

check_doctor() {
    "$folder/draftree" doctor
}

check_tests() {
    DRAFTREE_TEST_BINARY=$folder/draftree DRAFTREE_TEST_DEVICE=cuda:0 "$folder/e2e" --quiet "$@"
}

# For a card that can run them all. The 27B pair is left out, as it would take minutes without tensor cores.
check_variants() {
    local kernels status=0
    for kernels in ${DRAFTREE_TEST_VARIANTS:-blackwell ampere turing volta portable}; do
        echo "-- $kernels ($SECONDS s in)"
        DRAFTREE_TEST_KERNELS=$kernels check_tests exact:: quantised:: int8:: parallel::cards:: --skip 27b || status=1
    done
    return "$status"
}

check_cards() {
    local card status=0
    for card in ${DRAFTREE_TEST_CARDS:-v100 rtx2060 rtx3060 rtx4090 rtx5090}; do
        echo "-- $card ($SECONDS s in)"
        "$folder/draftree" doctor --card "$card" | sed -n '/^cuda:/,$p' || status=1
        DRAFTREE_TEST_CARD=$card check_tests exact:: quantised:: int8:: parallel::cards:: any_share_streamed --skip 27b || status=1
    done
    return "$status"
}

sanitize() {
    compute-sanitizer --tool "$1" --error-exitcode 1 --print-limit 10 "$folder/draftree" run --device cuda:0 --kernels "$kernels" \
        -m tests/fixtures/target-q4_k_m.gguf -d "$2" --kv-type "$3" --budget 22 -n 10 --raw -q \
        --temperature 0.7 --top-k 20 --top-p 0.95 --seed 1 "${@:5}" -p "$4" 2>&1 | grep -o '=====.*' | sed "s|^|$1 ${2##*/} |"
}

check_sanitizer() {
    # Each digit is a token, so the long prompt has two passes of many rows, and one of few.
    local tool job jobs=() status=0 short='def fibonacci(n):' long
    # The sanitizer can slow the first run's check until it gives up, and would then watch the portable kernels.
    local kernels
    kernels=$("$folder/draftree" run --device cuda:0 -m tests/fixtures/llama.gguf -d none --dry-run a 2>&1 | grep -oP '\w+(?= kernels\))')
    echo "-- $kernels"
    long=$(printf '%0550d' 7)
    for tool in memcheck initcheck synccheck racecheck; do
        sanitize "$tool" tests/fixtures/dflash-q8_0.gguf f16 "$short" &
        jobs+=("$!")
        sanitize "$tool" tests/fixtures/dflash-q8_0.gguf f16 "$long" --prefill-rows 256 --budget 70 -n 3 --draft-set scan=true &
        jobs+=("$!")
        sanitize "$tool" mtp q8_0,q4_0 "$short" --resident-weights 1MiB --host-memory 3MiB -n 3 &
        jobs+=("$!")
    done
    for job in "${jobs[@]}"; do
        wait "$job" || status=1
    done
    return "$status"
}

(($#)) || set -- doctor tests variants cards sanitizer
failed=()
for part in "$@"; do
    printf '\n== %s (%d s in)\n' "$part" "$SECONDS"
    case $part in
        doctor) check_doctor ;;
        tests) check_tests ;;
        variants) check_variants ;;
        cards) check_cards ;;
        sanitizer) check_sanitizer ;;
        *) false ;;
    esac || failed+=("$part")
done
if ((${#failed[@]})); then
    echo "failed: ${failed[*]}" >&2
    exit 1
fi
echo "all passed, in $SECONDS s"
