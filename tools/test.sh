#!/usr/bin/env bash
# Runs tests in the environment that an app's run.sh makes for a device:
#   bash tools/test.sh APP DEVICE "EXTRA_REQUIREMENTS_FILES" PYTEST_ARGUMENT...
set -euo pipefail
export REPRISE_APP=$1 REPRISE_DEVICE=$2
read -ra extras <<<"$3"
# shellcheck disable=SC1090,SC1091
source "$REPRISE_APP/run.sh" --device "$REPRISE_DEVICE"

if [[ -n ${REPRISE_VENV:-} ]]; then
    [[ $REPRISE_VENV != *-cu126 ]] || extras=() # it has its own build of DALI
    (
        reprise_lock "$REPRISE_VENV" # an app's suite and that of common/ may start at once
        for file in requirements-dev.txt "${extras[@]/#/$REPRISE_APP/}"; do
            reprise_install "$file" "$REPRISE_VENV" "$REPRISE_APP/requirements.txt"
        done
    )
    unset REPRISE_VENV
fi
if [[ $REPRISE_DEVICE != cpu ]]; then
    "$PYTHON" "$REPRISE_APP/__main__.py" doctor --device "$REPRISE_DEVICE"
    export NVIDIA_TF32_OVERRIDE=0 # the tests' tolerances are those of float32
fi
# Tests start hundreds of processes, beside another app's: none should recompile or spin.
unset PYTHONDONTWRITEBYTECODE
export OMP_WAIT_POLICY=passive
exec "$PYTHON" -m pytest -q "${@:4}"
