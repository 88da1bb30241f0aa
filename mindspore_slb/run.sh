#!/usr/bin/env bash
# bash run.sh [COMMAND | train.py | eval.py | export.py] [flags]: sets up on first use, then runs.
set -euo pipefail
app=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
# shellcheck source=common/setup.sh
source "$app/../common/setup.sh"
reprise_setup "$app"

case ${1:-} in
train.py | eval.py | export.py) exec "$PYTHON" "$app/$1" "${@:2}" ;;
*) exec "$PYTHON" "$app/__main__.py" "$@" ;;
esac
