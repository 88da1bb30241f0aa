#!/usr/bin/env bash
# bash run_eval_gpu.sh PYTHON_PATH CONFIG_FILE DATASET_PATH CHECKPOINT_PATH [flags]
# shellcheck source=mindspore_slb/scripts/common.sh
source "$(dirname "$0")/common.sh"
evaluate "$@"
