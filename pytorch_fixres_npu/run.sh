#!/usr/bin/env bash
# bash run.sh [COMMAND | main_*.py] [flags]: sets up on first use, then runs. Try --help.
set -euo pipefail
app=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"

if [[ " $* " != *" --device"[\ =]c* ]] && npu-smi info >/dev/null 2>&1; then
    # shellcheck source=pytorch_fixres_npu/test/env_npu.sh
    source "$app/test/env_npu.sh"
    reprise_setup "$app" requirements-npu.txt
else
    reprise_setup "$app"
fi

if [[ ${1:-} == main_*.py && -f $app/$1 ]]; then
    exec "$PYTHON" "$app/$1" "${@:2}"
fi
exec "$PYTHON" "$app/__main__.py" "$@"
