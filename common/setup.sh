#!/usr/bin/env bash
# Makes an app's virtual environment. Sourced by each run.sh, or run on its own:
#   bash common/setup.sh APP_FOLDER [REQUIREMENTS_FILE...]   prints the path of its Python
# A requirements file may have the comment lines
#   "# size: N MB" (on disk), "# platforms: Linux-x86_64 ..." and "# replaces: PACKAGE".

reprise_fail() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

reprise_fact() { sed -n "s/^# $1: //p" "$2" | tr -d '\r'; }

reprise_find_python() {
    local candidate
    local check='import sys, ensurepip; sys.exit(sys.version_info[:2] not in ((3, 11), (3, 12)))'
    for candidate in python3.11 python3.12 python3 python; do
        if "$candidate" -c "$check" 2>/dev/null; then
            printf '%s\n' "$candidate"
            return
        fi
    done
    reprise_fail "found no Python 3.11 or 3.12 with venv. Install one (Debian, Ubuntu:" \
        "apt install python3-venv), or set PYTHON to an environment that has the requirements."
}

# Stops before anything is downloaded.
reprise_check_machine() {
    local file=$1 venv=$2 platform platforms size free
    platform="$(uname -s)-$(uname -m)"
    platforms=$(reprise_fact platforms "$file")
    if [[ -n $platforms && " $platforms " != *" $platform "* ]]; then
        reprise_fail "$file has builds for $platforms, but this is $platform." \
            "Use one of those (on Windows: WSL), or set PYTHON to an environment of your own."
    fi
    size=$(reprise_fact size "$file")
    free=$(df -Pm "$(dirname "$venv")" | awk 'NR == 2 { print $4 }')
    if ((free < ${size% MB} + 0)); then
        reprise_fail "$file needs $size in $venv, and $free MB are free." \
            "Free some space, or set REPRISE_VENVS to a folder on another disk."
    fi
}

# A stamp is written last, so the next call finishes an interrupted install.
reprise_install() {
    local file=$1 venv=$2 python replaced stamp
    stamp="$venv/installed-$(basename "$file")"
    cmp -s "$file" "$stamp" && return
    reprise_check_machine "$file" "$venv"
    if [[ $(basename "$file") == requirements.txt ]]; then
        python=$(reprise_find_python) || exit
        "$python" -m venv --clear "$venv" || reprise_fail "cannot create $venv."
    fi
    echo "Installing $file into $venv, once (about $(reprise_fact size "$file")):" >&2
    sed -n 's/^\([A-Za-z][^ ;]*\).*/\1/p' "$file" | cut -d= -f1 | uniq | paste -sd' ' - >&2
    local pip=("$venv/bin/python" -m pip --disable-pip-version-check) log="$venv/install.log"
    replaced=$(reprise_fact replaces "$file")
    if [[ -n $replaced ]]; then
        # Fetch first: with no network the environment then stays as it was.
        "${pip[@]}" download --no-deps -d "$venv/wheels" -r "$file" >"$log" 2>&1 &&
            "${pip[@]}" uninstall -y "$replaced" >>"$log" 2>&1 &&
            "${pip[@]}" install --find-links "$venv/wheels" -r "$file" >>"$log" 2>&1 &&
            rm -r "$venv/wheels"
    else
        "${pip[@]}" install -r "$file" >"$log" 2>&1
    fi || {
        tail -n 5 "$log" >&2
        reprise_fail "pip failed; see $log. Check the network, then run the command again."
    }
    cp "$file" "$stamp"
}

# Sets PYTHON, unless it is set, to the app's environment with the named files installed.
reprise_setup() {
    local app file
    app=$(cd "$1" && pwd)
    shift
    if [[ -n ${PYTHON:-} ]]; then
        command -v "$PYTHON" >/dev/null || reprise_fail "PYTHON=$PYTHON is not a program."
        unset REPRISE_VENV
        return
    fi
    export REPRISE_VENV="$app/.venv"
    if [[ -n ${REPRISE_VENVS:-} ]]; then
        mkdir -p "$REPRISE_VENVS"
        REPRISE_VENV="$(cd "$REPRISE_VENVS" && pwd)/$(basename "$app")"
    fi
    (
        # Two first calls at once must not install over each other.
        if command -v flock >/dev/null; then
            exec 9<"$(dirname "$REPRISE_VENV")"
            flock 9 || true
        fi
        [[ -x $REPRISE_VENV/bin/python ]] || rm -f "$REPRISE_VENV/installed-requirements.txt"
        for file in requirements.txt "$@"; do
            [[ $file == */* ]] || file="$app/$file"
            reprise_install "$file" "$REPRISE_VENV"
        done
    ) || exit
    PYTHON="$REPRISE_VENV/bin/python"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set -euo pipefail
    reprise_setup "$@"
    printf '%s\n' "$PYTHON"
fi
