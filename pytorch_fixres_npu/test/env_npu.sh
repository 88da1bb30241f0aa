#!/usr/bin/env bash
# Source this to make CANN visible. ASCEND_SET_ENV names its set_env.sh if it is somewhere else.

reprise_load_cann() {
    local script options=$-
    for script in "${ASCEND_SET_ENV:-}" {/usr/local,"$HOME"}/Ascend/{cann,ascend-toolkit}/set_env.sh; do
        if [[ -f $script ]]; then
            set +u # the vendor's script reads unset variables
            # shellcheck disable=SC1090
            source "$script"
            [[ $options != *u* ]] || set -u
            export ASCEND_GLOBAL_LOG_LEVEL=${ASCEND_GLOBAL_LOG_LEVEL:-3} # errors only
            export ASCEND_SLOG_PRINT_TO_STDOUT=${ASCEND_SLOG_PRINT_TO_STDOUT:-0}
            return
        fi
    done
    [[ -z ${ASCEND_HOME_PATH:-} ]] || return 0
    echo "error: CANN's set_env.sh was not found. Install CANN, or set ASCEND_SET_ENV." >&2
    return 2
}

reprise_load_cann
