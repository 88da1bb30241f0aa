#!/usr/bin/env bash
# One worker, or the one that TF_CONFIG names; --nproc N starts several.
exec bash "$(dirname "$0")/../run.sh" resnet_split.py "$@"
