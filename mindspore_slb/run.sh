#!/usr/bin/env bash
# bash run.sh [COMMAND | train.py | eval.py | export.py] [flags]: sets up on first use, then runs.
set -euo pipefail
app=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
# shellcheck source=common/devices.sh
source "$app/../common/devices.sh"

if reprise_has_npu "$@"; then
    [[ ${1:-} == fetch ]] || reprise_load_cann
    reprise_setup "$app" requirements-npu.txt
else
    reprise_setup "$app"
fi
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0 # sourced, it only sets up

case ${1:-} in
train.py | eval.py | export.py) exec "$PYTHON" "$app/$1" "${@:2}" ;;
*) exec "$PYTHON" "$app/__main__.py" "$@" ;;
esac
