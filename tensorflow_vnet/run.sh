#!/usr/bin/env bash
# bash run.sh [COMMAND | SCRIPT.py] [flags]: sets up on first use, then runs. Try --help.
set -euo pipefail
app=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
# shellcheck source=common/devices.sh
source "$app/../common/devices.sh"

# TensorFlow has one build, for CUDA 12, which compiles its kernels anew for a later card.
has_gpu=$(reprise_cuda 99 "$@")
if [[ " $* " == *" --engine"[\ =]"horovod "* ||
    -n ${HOROVOD_RANK:-}${OMPI_COMM_WORLD_RANK:-}${MPI_LOCALRANKID:-} ]]; then
    # Horovod is compiled against the machine's own CUDA and NCCL.
    [[ -z $has_gpu ]] || export HOROVOD_GPU_OPERATIONS=${HOROVOD_GPU_OPERATIONS:-NCCL}
    reprise_setup "$app" requirements-horovod.txt
else
    reprise_setup "$app" ${has_gpu:+requirements-gpu.txt}
fi
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0 # sourced, it only sets up

if [[ ${1:-} =~ ^(main|export|download_dataset|examples/vnet_[a-z_]+)\.py$ && -f $app/$1 ]]; then
    exec "$PYTHON" "$app/$1" "${@:2}"
fi
exec "$PYTHON" "$app/__main__.py" "$@"
