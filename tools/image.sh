#!/usr/bin/env bash
# make image: bash tools/image.sh APP VARIANT [flags of the engine's build command]
set -euo pipefail
CDPATH='' cd "$(dirname "$0")/.."
app=$1 variant=$2
shift 2

if [[ ! -f $app/Dockerfile ]]; then
    echo "error: name one app, such as: make image APP=paddle_resnet" >&2
    exit 2
fi
if [[ -z ${ENGINE:-} ]]; then
    # A docker client may have no engine behind it.
    for candidate in docker podman buildah; do
        if "$candidate" info >/dev/null 2>&1; then ENGINE=$candidate && break; fi
    done
fi
if [[ -z ${ENGINE:-} ]]; then
    echo "error: found no working docker, podman or buildah. Install or start one." >&2
    exit 2
fi

exec "$ENGINE" build -f "$app/Dockerfile" -t "reprise/$app:$variant" --build-arg "VARIANT=$variant" \
    ${BASE:+--build-arg "BASE=$BASE"} "$@" .
