#!/usr/bin/env bash
# Takes [CHECKPOINT [PREFIX]] [flags], and writes ./checkpoint_qat and ./inference_qat.
exec bash "$(dirname "$0")/after_dense.sh" qat "$@"
