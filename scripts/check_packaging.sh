#!/usr/bin/env bash
# Installs the last commit in each way that a user might, and runs the demo outside the checkout.
# Each way gets a fresh environment, with the oldest torch and transformers that the package allows.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

grep -oE '"(torch|transformers)>=[0-9.]+' "$root/pyproject.toml" | sed 's/"//; s/>=/==/' > oldest.txt
git clone --quiet "$root" clone
"$root/.venv/bin/python" -m build --outdir dist clone > build.log  # the wheel is built from the sdist

check() {  # takes a name, what to install, and a pattern for the kernels that it must use
    python3 -m venv "$1"
    "$1/bin/pip" install --quiet --no-compile --constraint oldest.txt "$2"
    if "$1/bin/pip" freeze | grep -iE '^(fastapi|uvicorn|ray|valkey|obstore|peft|boto3)=='; then
        echo "$1: the base install pulled in an extra" && exit 1
    fi
    "$1/bin/kvboost" demo --model HuggingFaceTB/SmolLM2-135M-Instruct > "$1.out" 2> "$1.err"
    grep -E "with ($3) kernels" "$1.out"
    [ "$1" != wheel ] || "$1/bin/python" "$root/scripts/check_wheel.py"
    "$1/bin/kvboost" serve 2> "$1.serve" || grep -F "pip install '.[server]'" "$1.serve"
    rm -rf "$1"
    echo "$1: passed"
}

native='amx|avx2|avx2_vnni|avx512|avx512_vnni|avx512_bf16|neon|neon_dot|portable'
check wheel dist/*.whl "$native"
check sdist dist/*.tar.gz "$native"
check git "git+file://$root" "$native"
CC=false PIP_NO_CACHE_DIR=1 check no-compiler dist/*.tar.gz pytorch
grep -F "C kernels are not built" no-compiler.err
grep -F "the compiler failed" no-compiler.err
