#!/usr/bin/env bash
exec bash "$(dirname "$0")/case.sh" finetune performance 1 "$@"
