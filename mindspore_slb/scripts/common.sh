#!/usr/bin/env bash
# Reads the reference's positional arguments into `flags`. Words from the first --flag on are kept.

refuse() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

# read_arguments USAGE COUNTS WORD...: sets `app`, `places` and `flags`.
read_arguments() {
    local usage=$1 counts=$2
    shift 2
    places=()
    while (($#)) && [[ $1 != --* ]]; do
        places+=("$1")
        shift
    done
    [[ " $counts " == *" ${#places[@]} "* ]] ||
        refuse "usage: bash $(basename "$0") PYTHON_PATH CONFIG_FILE DATASET_PATH $usage [flags]"
    app=${places[0]}
    [[ -f $app/train.py && -f $app/run.sh ]] ||
        refuse "PYTHON_PATH is the folder of this app's train.py, not $app."
    flags=(--config_path "${places[1]}" --data_path "${places[2]}" --device_target GPU)
    further=("$@")
}

# train FLAG... -- WORD...
train() {
    local own=()
    while [[ $1 != -- ]]; do
        own+=("$1")
        shift
    done
    read_arguments "[CKPT_TYPE CKPT_PATH]" "3 5" "${@:2}"
    case ${places[3]:-} in
    "") ;;
    PRETRAINED) flags+=(--pre_trained "${places[4]}") ;;
    FP32) refuse "the published search cannot use float weights. See --recipe own-data and --pretrained." ;;
    *) refuse "CKPT_TYPE is PRETRAINED, not ${places[3]}." ;;
    esac
    exec bash "$app/run.sh" train.py "${flags[@]}" "${own[@]}" --overridden-by "${further[@]}"
}

evaluate() {
    read_arguments CHECKPOINT_PATH 4 "$@"
    exec bash "$app/run.sh" eval.py "${flags[@]}" --checkpoint_file_path "${places[3]}" --overridden-by "${further[@]}"
}
