#!/usr/bin/env bash
# bash run.sh [COMMAND | main_*.py] [flags]: sets up on first use, then runs. Try --help.
set -euo pipefail
app=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
# shellcheck source=common/devices.sh
source "$app/../common/devices.sh"

cuda=$(reprise_cuda 10 "$@")
if reprise_has_npu "$@"; then
    [[ ${1:-} == fetch ]] || reprise_load_cann
    reprise_setup "$app" requirements-npu.txt
elif [[ $cuda == 12 ]]; then
    reprise_setup "$app" requirements-cu126.txt
else
    reprise_setup "$app"
fi
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0 # sourced, it only sets up

if [[ ${1:-} == main_*.py && -f $app/$1 ]]; then
    exec "$PYTHON" "$app/$1" "${@:2}"
fi
exec "$PYTHON" "$app/__main__.py" "$@"
