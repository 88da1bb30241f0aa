#!/usr/bin/env bash
# What the machine has, for run.sh to choose a build. distributed/accelerators.py has the same limits.

# reprise_allows DEVICE WORD...: whether the last --device among the words leaves that one open.
reprise_allows() {
    local device=$1 chosen=auto previous='' word
    for word in "${@:2}"; do
        case $previous in --device | --device[-_]target) chosen=$word ;; esac
        case $word in --device=* | --device[-_]target=*) chosen=${word#*=} ;; esac
        previous=$word
    done
    chosen=$(tr '[:upper:]' '[:lower:]' <<<"$chosen" | sed 's/^gpu$/cuda/; s/^ascend$/npu/')
    [[ $chosen == auto || $chosen == "$device" ]]
}

# reprise_fetches_for DEVICE WORD...: whether this is fetch for that device, which need not be here.
reprise_fetches_for() { [[ ${2:-} == fetch ]] && reprise_allows "$@" && ! reprise_allows cpu "${@:2}"; }

# reprise_cuda LIMIT WORD...: prints 13 or 12, the newest CUDA that suits every card, or nothing.
# LIMIT is the first compute capability that the app's CUDA 12 build is too old for.
reprise_cuda() {
    reprise_allows cuda "${@:2}" || return 0
    case ${REPRISE_CUDA:-} in
    12 | 13) echo "$REPRISE_CUDA" ;;
    none) ;;
    '')
        if reprise_fetches_for cuda "${@:2}" && ! nvidia-smi -L >/dev/null 2>&1; then
            echo "error: no card here tells which build to fetch. Set REPRISE_CUDA=13 for driver 580" \
                "or later and compute capability 7.5 or more, and otherwise REPRISE_CUDA=12." >&2
            return 2
        fi
        { nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null || :; } |
            LC_ALL=C awk -F, -v limit="$1" '
                /^ *[0-9.]+, *[0-9.]+/ {
                    cards++
                    fit13 += ($1 + 0 >= 580 && $2 + 0 >= 7.5)
                    fit12 += ($1 + 0 >= 525 && $2 + 0 >= 6 && $2 + 0 < limit)
                }
                END { if (cards && fit13 == cards) print 13; else if (cards && fit12 == cards) print 12 }'
        ;;
    *)
        echo "error: REPRISE_CUDA is 13, 12 or none; not $REPRISE_CUDA." >&2
        return 2
        ;;
    esac
}

reprise_has_npu() {
    reprise_fetches_for npu "$@" || { reprise_allows npu "$@" && npu-smi info >/dev/null 2>&1; }
}

# Makes CANN visible. ASCEND_SET_ENV names its set_env.sh if it is somewhere else.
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
    echo "error: CANN's set_env.sh was not found, so the NPU cannot be used. Install CANN," \
        "set ASCEND_SET_ENV, or pass --device cpu." >&2
    return 2
}
