#!/usr/bin/env bash
# Steps 100 to 120 of one epoch under Nsight Systems, into ./log. Further flags win.
set -euo pipefail
command -v nsys >/dev/null || { echo "error: found no nsys. Install Nsight Systems." >&2 && exit 2; }
mkdir -p log
out=$(mktemp -d log/run-XXXXXX)  # a finished run would not be run again
export ENABLE_PROFILE=1 PROFILE_START_STEP=${PROFILE_START_STEP:-100} PROFILE_STOP_STEP=${PROFILE_STOP_STEP:-120}
exec nsys profile --trace cuda,nvtx,osrt,cudnn,cublas --capture-range cudaProfilerApi \
    --capture-range-end stop --output ./log/%p \
    bash "$(dirname "$0")/../run.sh" train.py --device cuda --nproc 8 --epochs 1 --run-scope train_only \
    --out "$out" --overridden-by "$@"
