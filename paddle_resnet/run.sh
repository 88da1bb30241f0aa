#!/usr/bin/env bash
# bash run.sh [COMMAND | train.py | inference.py] [flags]: sets up on first use, then runs. Try --help.
set -euo pipefail
app=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
# shellcheck source=common/devices.sh
source "$app/../common/devices.sh"

cuda=$(reprise_cuda 10 "$@")
case $cuda in
13) reprise_setup "$app" requirements-gpu.txt ;;
12) reprise_setup "$app" requirements-cu126.txt ;;
*) reprise_setup "$app" ;;
esac
[[ ${BASH_SOURCE[0]} == "$0" ]] || return 0 # sourced, it only sets up

if [[ ${1:-} == train.py || ${1:-} == inference.py ]]; then
    exec "$PYTHON" "$app/$1" "${@:2}"
fi
if [[ ${1:-} == export_model.py ]]; then
    echo "error: NVIDIA has removed that script. Use: bash run.sh export --checkpoint PATH" >&2
    exit 2
fi
exec "$PYTHON" "$app/__main__.py" "$@"
