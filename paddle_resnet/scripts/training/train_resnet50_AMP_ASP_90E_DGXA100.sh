#!/usr/bin/env bash
# Takes [CHECKPOINT [PREFIX]] [flags], and writes ./checkpoint_asp and ./inference_asp.
exec bash "$(dirname "$0")/after_dense.sh" asp "$@"
