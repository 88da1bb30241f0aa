#!/usr/bin/env bash
# Fails unless the machine has what Horovod needs to be compiled for GPUs: CUDA 12's nvcc, and NCCL.
# The set-up runs it before it installs anything. It looks where Horovod's CMake files look.
set -euo pipefail

CUDA_MAJOR_VERSION=12 # that of TensorFlow 2.15

refuse() {
    echo "error: Horovod is compiled for GPUs here, which needs $*" \
        "Or leave out --engine horovod and its launcher, and use --nproc." >&2
    exit 2
}

# Prints the path of the nvcc that the build would take, or nothing.
find_nvcc() {
    local candidates=(
        "${CUDACXX:-}" nvcc "${CUDAToolkit_ROOT:+$CUDAToolkit_ROOT/bin/nvcc}"
        "${CUDA_PATH:+$CUDA_PATH/bin/nvcc}" /usr/local/cuda/bin/nvcc
    )
    mapfile -t -O "${#candidates[@]}" candidates < <(printf '%s\n' /usr/local/cuda-*/bin/nvcc | sort -rV)
    [[ -z ${HOROVOD_CUDA_HOME:-} ]] || candidates=("$HOROVOD_CUDA_HOME/bin/nvcc")
    command -v "${candidates[@]}" | sed -n 1p || :
}

# has_nccl_file HINTS NAME...: whether one of the names is in the folders HINTS, or under a prefix.
has_nccl_file() {
    local folders prefixes prefix folder name
    IFS=: read -ra folders <<<"$1"
    IFS=: read -ra prefixes <<<"${HOROVOD_NCCL_HOME:-}:${NCCL_ROOT:-}:${CMAKE_PREFIX_PATH:-}"
    for prefix in "${prefixes[@]}" "$cuda_home" "$cuda_home"/targets/* /usr/local /usr; do
        [[ -z $prefix ]] || folders+=("$prefix"{,/include,/lib,/lib64}{,"/$(uname -m)-linux-gnu"})
    done
    for folder in "${folders[@]}"; do
        for name in "${@:2}"; do
            [[ -z $folder || ! -f $folder/$name ]] || return 0
        done
    done
    return 1
}

[[ -n ${HOROVOD_GPU_OPERATIONS:-} && ${HOROVOD_GPU:-CUDA} == CUDA ]] || exit 0

nvcc=$(find_nvcc)
toolkit_remedy="Install CUDA $CUDA_MAJOR_VERSION's toolkit, and set HOROVOD_CUDA_HOME to its folder."
[[ -n $nvcc ]] || refuse "CUDA's compiler nvcc, and none was found. $toolkit_remedy"
version=$("$nvcc" --version | sed -n 's/.*release \([0-9.]*\).*/\1/p' || :)
[[ $version == "$CUDA_MAJOR_VERSION".* ]] ||
    refuse "the nvcc of CUDA $CUDA_MAJOR_VERSION, but $nvcc is of ${version:-an unknown version}." \
        "$toolkit_remedy"

[[ $HOROVOD_GPU_OPERATIONS == NCCL ]] || exit 0

cuda_home=$(dirname "$(dirname "$(realpath "$nvcc")")")
nccl_remedy="Install NCCL (Debian, Ubuntu: libnccl-dev), or set HOROVOD_NCCL_HOME to its folder."
has_nccl_file "${HOROVOD_NCCL_INCLUDE:-}:${CMAKE_INCLUDE_PATH:-}" nccl.h ||
    refuse "NCCL's header nccl.h, and none was found. $nccl_remedy"
has_nccl_file "${HOROVOD_NCCL_LIB:-}:${CMAKE_LIBRARY_PATH:-}" libnccl_static.a libnccl.so ||
    refuse "NCCL's libnccl_static.a or libnccl.so, and neither was found. $nccl_remedy"
