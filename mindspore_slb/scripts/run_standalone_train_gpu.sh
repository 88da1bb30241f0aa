#!/usr/bin/env bash
# bash run_standalone_train_gpu.sh PYTHON_PATH CONFIG_FILE DATASET_PATH [PRETRAINED CKPT_PATH] [flags]
# shellcheck source=mindspore_slb/scripts/common.sh
source "$(dirname "$0")/common.sh"
train --output_path train --run_distribute False -- "$@"
