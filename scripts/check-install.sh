#!/usr/bin/env bash
# Installs tpu-dist in new environments outside the checkout, and runs it there.
#   check-install.sh wheel   the wheel in dist/: with the core, then without it on the newest torch
#   check-install.sh git     the last commit, built by pip with nothing but Rust and a C compiler
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$root"/examples/{gpt,train_gpt}.py "$root"/tests/jobs.py "$work"
cd "$work"
export TPU_SKIP_MDS_QUERY=1 UV_SYSTEM_CERTS=1
unset PYTHONDONTWRITEBYTECODE

install() {
    "$root/.venv/bin/uv" venv --quiet --python "$root/.venv/bin/python" "$1"
    "$root/.venv/bin/uv" pip install --quiet --python "$1/bin/python" "${@:2}"
}

expect() {
    timeout 900 "${@:2}" >output 2>&1 || true
    grep -E "$1" output || { cat output; echo "expected /$1/ from: ${*:2}"; exit 1; }
}

if [ "$1" = git ]; then
    "$root/.venv/bin/python" -m venv tpu
    tpu/bin/pip install --quiet "tpu-dist[tpu] @ git+file://localhost$root"
else
    wheel=$(echo "$root"/dist/tpu_dist-*-abi3-*.whl)
    install cpu "$wheel" torch==2.16.0
    expect 'sum=3 backend=tpu_dist' env BACKEND=tpu_dist cpu/bin/torchrun --nproc-per-node 2 --local-addr 127.0.0.1 \
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 jobs.py one_sum
    expect 'pip install "tpu-dist\[tpu\]"' cpu/bin/tpurun --virtual v5e:2x2 train_gpt.py
    "$root/.venv/bin/uv" pip install --quiet --python cpu/bin/python numpy psutil pytest pytest-timeout
    expect '^[0-9]+ passed, [0-9]+ deselected' env TEST_DEVICES=cpu cpu/bin/pytest -q -p no:cacheprovider -W ignore \
        "$root"/tests/test_{collectives,groups}.py -k 'cpu and not (wrong or slices or beside)'
    install tpu "$wheel[tpu]" --constraints "$root/requirements.lock"
fi
expect 'step +20/20 +loss [23]\.' tpu/bin/tpurun --virtual v5p:1x2x1 train_gpt.py --steps 20
