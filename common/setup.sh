#!/usr/bin/env bash
# Makes an app's virtual environment. Sourced by each run.sh, or run on its own:
#   bash common/setup.sh APP_FOLDER [REQUIREMENTS_FILE...]   prints the path of its Python
# A requirements file may state facts in comment lines:
#   size: N MB (on disk)    platforms: Linux-x86_64 ...    python: 3.11    replaces: PACKAGE
#   environment: NAME       if named first, it takes requirements.txt's place, in .venv-NAME
#   compiles: PACKAGE       that one is built against the others, with "variables: NAME=VALUE ..."

reprise_fail() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

reprise_fact() { sed -n "s/^# $1: //p" "$2" | tr -d '\r'; }

reprise_find_python() {
    local candidate versions=${1:-3.11 or 3.12}
    local check='import sys, ensurepip; sys.exit("%d.%d" % sys.version_info[:2] not in sys.argv[1].split())'
    for candidate in python3.11 python3.12 python3 python; do
        if "$candidate" -c "$check" "$versions" 2>/dev/null; then
            printf '%s\n' "$candidate"
            return
        fi
    done
    reprise_fail "found no Python $versions with venv. Install one (Debian, Ubuntu:" \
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
    if [[ -n $(reprise_fact compiles "$file") ]] && ! { hash "${CXX:-g++}" make; } 2>/dev/null; then
        reprise_fail "$file compiles a package, which needs g++ and make" \
            "(Debian, Ubuntu: apt install g++ make python3-dev)."
    fi
    size=$(reprise_fact size "$file")
    free=$(df -Pm "$(dirname "$venv")" | awk 'NR == 2 { print $4 }')
    if ((free < ${size% MB} + 0)); then
        reprise_fail "$file needs $size in $venv, and $free MB are free." \
            "Free some space, or set REPRISE_VENVS to a folder on another disk."
    fi
}

reprise_compile() {
    local file=$1 venv=$2 package=$3 variables
    local install=("$venv/bin/python" -m pip --disable-pip-version-check install -c "$venv/constraints.txt")
    read -ra variables <<<"$(reprise_fact variables "$file")"
    grep -v "^$package==" "$file" >"$venv/before-compiling.txt"
    # No cache: a wheel from it could have been built against another version of the framework.
    "${install[@]}" -r "$venv/before-compiling.txt" &&
        env "${variables[@]}" PATH="$venv/bin:$PATH" MAKEFLAGS="-j$(nproc)" \
            "${install[@]}" --no-build-isolation --no-cache-dir -r "$file"
}

# Prints what a file asks of pip: no comments, and the files that it includes written out.
reprise_requirements() {
    local line
    awk '{ sub(/(^|[ \t])#.*/, ""); sub(/[ \t\r]+$/, "") } NF' "$1" | while read -r line; do
        if [[ $line == '-r '* ]]; then
            reprise_requirements "$(dirname "$1")/${line#-r }"
        else
            printf '%s\n' "$line"
        fi
    done
}

reprise_is_installed() {
    local venv=$1 file stamp
    [[ -x $venv/bin/python ]] || return
    for file in "${@:2}"; do
        stamp="$venv/installed-$(basename "$file")"
        [[ -f $stamp && $(reprise_requirements "$file") == "$(reprise_requirements "$stamp")" ]] ||
            return
    done
}

# Refuses a folder that this script did not make. The first release left no marker, only a stamp.
reprise_check_owner() {
    local venv=$1 stamps=("$1"/installed-requirements*.txt)
    [[ -e $venv && -n $(ls -A "$venv") ]] || return 0
    [[ ! -f $venv/made-by-reprise ]] || return 0
    [[ -f $venv/pyvenv.cfg && (-f ${stamps[0]} || -f $venv/install.log) ]] ||
        reprise_fail "$venv is not an environment that Reprise made, so it is left alone." \
            "Move it, set REPRISE_VENVS to another folder, or set PYTHON to an environment of yours."
}

# Anything else that someone has put into the environment's folder stays.
reprise_create() {
    local python=$1 venv=$2
    mkdir -p "$venv" && touch "$venv/made-by-reprise" &&
        rm -rf "${venv:?}"/{installed-*.txt,bin,include,lib,lib64,share,wheels} &&
        "$python" -m venv "$(cd "$venv" && pwd -P)"
}

# Prints the locked versions that apply: those of constraints.txt, or of the environment's own file.
reprise_constraints() {
    local venv=$1 base=$2 wanted=$3 lock unlocked='^$'
    lock="$(dirname "$base")/$(basename "$base" | sed 's/^requirements/constraints/')"
    [[ -f $lock ]] || lock="$(dirname "$base")/constraints.txt"
    [[ -f $lock ]] || return 0
    # A build from a vendor's index, which the lock has not seen, chooses its own CUDA libraries.
    if grep -qs -e --extra-index-url "$wanted" "$venv"/installed-*.txt; then
        unlocked='^(torch|triton|nvidia-|cuda-)'
    fi
    grep -Ev "$unlocked" "$lock"
}

# A stamp is written last, so the next call finishes an interrupted install.
reprise_install() {
    local file=$1 venv=$2 base=$3 python replaced compiled
    reprise_is_installed "$venv" "$file" && return
    reprise_check_owner "$venv"
    reprise_check_machine "$file" "$venv"
    if [[ $file == "$base" ]]; then
        python=$(reprise_find_python "$(reprise_fact python "$file")") || exit
        reprise_create "$python" "$venv" || reprise_fail "cannot create $venv."
    fi
    local pip=("$venv/bin/python" -m pip --disable-pip-version-check)
    local log="$venv/install.log" wanted="$venv/installing.txt" locked=(-c "$venv/constraints.txt")
    replaced=$(reprise_fact replaces "$file")
    compiled=$(reprise_fact compiles "$file")
    reprise_requirements "$file" | sed "/^$replaced==/d" >"$wanted"
    reprise_constraints "$venv" "$base" "$wanted" >"$venv/constraints.txt"
    echo "Installing $file into $venv, once (about $(reprise_fact size "$file")):" >&2
    sed -n 's/^\([A-Za-z][^ ;]*\).*/\1/p' "$wanted" | cut -d= -f1 | uniq | paste -sd' ' - >&2
    if [[ -n $compiled ]]; then
        echo "Compiling $compiled takes about ten minutes." >&2
        reprise_compile "$file" "$venv" "$compiled" >"$log" 2>&1
    elif [[ -n $replaced ]]; then
        # Fetch first: with no network the environment then stays as it was.
        "${pip[@]}" download --no-deps -d "$venv/wheels" -r "$wanted" >"$log" 2>&1 &&
            "${pip[@]}" uninstall -y "$replaced" >>"$log" 2>&1 &&
            "${pip[@]}" install "${locked[@]}" --find-links "$venv/wheels" -r "$wanted" >>"$log" 2>&1 &&
            rm -r "$venv/wheels"
    else
        "${pip[@]}" install "${locked[@]}" -r "$wanted" >"$log" 2>&1
    fi || {
        tail -n 5 "$log" >&2
        reprise_fail "pip failed; see $log. Check the network, then run the command again."
    }
    reprise_requirements "$file" >"$venv/installed-$(basename "$file")"
}

# Holds descriptor 9 until the shell ends. NFS passes on a lock only for a file open for writing.
reprise_lock() {
    local lock
    lock="$(dirname "$1")/.$(basename "$1" | sed 's/^\.//').lock"
    command -v flock >/dev/null || return 0
    { exec 9>>"$lock"; } 2>/dev/null ||
        reprise_fail "cannot write to $(dirname "$1"). Set REPRISE_VENVS to a folder of yours."
    flock 9 || echo "warning: cannot lock $lock, so install from one machine at a time." >&2
}

# Sets PYTHON, unless it is set, to the app's environment with the named files installed.
reprise_setup() {
    local app file base name='' files=()
    app=$(cd "$1" && pwd)
    shift
    if [[ -n ${PYTHON:-} ]]; then
        command -v "$PYTHON" >/dev/null || reprise_fail "PYTHON=$PYTHON is not a program."
        unset REPRISE_VENV
        return
    fi
    for file in requirements.txt "$@"; do
        [[ $file == */* ]] || file="$app/$file"
        files+=("$file")
    done
    (($# == 0)) || name=$(reprise_fact environment "${files[1]}")
    [[ -z $name ]] || files=("${files[@]:1}")
    base=${files[0]}
    export REPRISE_VENV="$app/.venv${name:+-$name}"
    if [[ -n ${REPRISE_VENVS:-} ]]; then
        mkdir -p "$REPRISE_VENVS"
        REPRISE_VENV="$(cd "$REPRISE_VENVS" && pwd)/$(basename "$app")${name:+-$name}"
    fi
    reprise_is_installed "$REPRISE_VENV" "${files[@]}" || (
        reprise_lock "$REPRISE_VENV" # two first calls at once must not install over each other
        for file in "${files[@]}"; do
            reprise_install "$file" "$REPRISE_VENV" "$base"
        done
    ) || exit
    PYTHON="$REPRISE_VENV/bin/python"
}

if [[ ${BASH_SOURCE[0]} == "$0" ]]; then
    set -euo pipefail
    reprise_setup "$@"
    printf '%s\n' "$PYTHON"
fi
