#!/usr/bin/env bash
exec bash "$(dirname "$0")/case.sh" train performance 1 "$@"
