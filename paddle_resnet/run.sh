#!/usr/bin/env bash
# bash run.sh [COMMAND | train.py | inference.py] [flags]: sets up on first use, then runs. Try --help.
set -euo pipefail
app=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"

if [[ " $* " != *" --device"[\ =]"cpu "* ]] && nvidia-smi -L 2>/dev/null | grep GPU >/dev/null; then
    reprise_setup "$app" requirements-gpu.txt
else
    reprise_setup "$app"
fi

if [[ ${1:-} == train.py || ${1:-} == inference.py ]]; then
    exec "$PYTHON" "$app/$1" "${@:2}"
fi
exec "$PYTHON" "$app/__main__.py" "$@"
