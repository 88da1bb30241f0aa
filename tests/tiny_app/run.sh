#!/usr/bin/env bash
# The tests give PYTHON: any app's environment has all that this one needs.
exec "$PYTHON" "$(dirname "${BASH_SOURCE[0]}")/__main__.py" "$@"
