#!/usr/bin/env bash
# Source this to make CANN visible. ASCEND_SET_ENV names its set_env.sh if it is somewhere else.

# shellcheck source=common/devices.sh
source "$(dirname "${BASH_SOURCE[0]}")/../../common/devices.sh"
reprise_load_cann
