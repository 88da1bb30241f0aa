#!/usr/bin/env bash
exec bash "$(dirname "$0")/case.sh" train full 8 "$@"
