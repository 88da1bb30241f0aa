#!/usr/bin/env bash
# bash run.sh [COMMAND | resnet_dp.py | resnet_split.py] [flags]: sets up on first use, then runs.
set -euo pipefail
app=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"

if [[ " $* " != *" --device"[\ =]"cpu "* ]] && nvidia-smi -L 2>/dev/null | grep GPU >/dev/null; then
    reprise_setup "$app" requirements-gpu.txt
else
    reprise_setup "$app"
fi

case ${1:-} in
resnet_dp.py | resnet_split.py) exec "$PYTHON" "$app/$1" "${@:2}" ;;
*) exec "$PYTHON" "$app/__main__.py" "$@" ;;
esac
