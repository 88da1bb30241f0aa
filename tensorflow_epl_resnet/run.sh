#!/usr/bin/env bash
# bash run.sh [COMMAND | resnet_dp.py | resnet_split.py] [flags]: sets up on first use, then runs.
set -euo pipefail
app=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
# shellcheck source=common/devices.sh
source "$app/../common/devices.sh"

# TensorFlow has one build, for CUDA 12, which compiles its kernels anew for a later card.
has_gpu=$(reprise_cuda 99 "$@")
reprise_setup "$app" ${has_gpu:+requirements-gpu.txt}
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0 # sourced, it only sets up

case ${1:-} in
resnet_dp.py | resnet_split.py) exec "$PYTHON" "$app/$1" "${@:2}" ;;
epl-launch)
    echo "error: --nproc does that job. For two workers, use: bash scripts/train_dp.sh --nproc 2" >&2
    exit 2
    ;;
*) exec "$PYTHON" "$app/__main__.py" "$@" ;;
esac
