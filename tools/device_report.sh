#!/usr/bin/env bash
# make device-report: runs tools/device_report in the environment that an app's run.sh makes.
#   [DEVICE=cuda] [DATA=FOLDER] [OUT=FILE] [COMMIT=HASH] bash tools/device_report.sh APP
set -euo pipefail
root=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
app_name=${1:-}
app_name=${app_name%/}
device=${DEVICE:-cuda}

if [[ $app_name == */* || ! -f $root/$app_name/run.sh ]]; then
    apps=$(cd "$root" && dirname ./*/run.sh | cut -c3- | paste -sd' ' -)
    echo "error: set APP to one of: $apps." >&2
    exit 2
fi
if [[ ! $device =~ ^(cuda|npu|cpu)$ ]]; then
    echo "error: DEVICE is cuda, npu or cpu; not $device." >&2
    exit 2
fi

# shellcheck disable=SC1090,SC1091
source "$root/$app_name/run.sh" --device "$device"
exec "$PYTHON" "$root/tools/device_report/__main__.py" "$app_name" --device="$device" \
    ${DATA:+"--data=$DATA"} ${OUT:+"--out=$OUT"} ${COMMIT:+"--commit=$COMMIT"}
