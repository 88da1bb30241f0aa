#!/usr/bin/env bash
# Makes an app's virtual environment. Sourced by each run.sh, or run on its own:
#   bash common/setup.sh APP_FOLDER [REQUIREMENTS_FILE...]   prints the path of its Python
# A requirements file may state facts in comment lines:
#   size: N MB (on disk)    platforms: Linux-x86_64 ...    python: 3.11    replaces: PACKAGE
#   environment: NAME       if named first, it takes requirements.txt's place, in .venv-NAME
#   compiles: PACKAGE       that one is built against the others, with "variables: NAME=VALUE ..."
#   library: FILE PACKAGE   a system library that the wheels do not bring, and Debian's package of it
#   check: SCRIPT           beside the file; it fails, and says why, if the machine lacks something

# shellcheck source=common/pip.sh
source "$(dirname "${BASH_SOURCE[0]}")/pip.sh"
# shellcheck source=common/uv.sh
source "$(dirname "${BASH_SOURCE[0]}")/uv.sh"
# shellcheck source=common/python.sh
source "$(dirname "${BASH_SOURCE[0]}")/python.sh"

reprise_fail() {
    printf 'error: %s\n' "$*" >&2
    exit 2
}

reprise_fact() { sed -n "s/^# $1: //p" "$2" | tr -d '\r'; }

# Stops before anything is downloaded.
reprise_check_machine() {
    local file=$1 venv=$2 platform platforms check size free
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
    check=$(reprise_fact check "$file")
    [[ -z $check ]] || bash "$(dirname "$file")/$check" || exit
    size=$(reprise_fact size "$file")
    free=$(df -Pm "$(dirname "$venv")" | awk 'NR == 2 { print $4 }')
    if ((free < ${size% MB} + 0)); then
        reprise_fail "$file needs $size in $venv, and $free MB are free." \
            "Free some space, or set REPRISE_VENVS to a folder on another disk."
    fi
}

# Without the library, the install would succeed and the framework then fail to load.
reprise_check_library() {
    local file=$1 python=$2 library package
    read -r library package <<<"$(reprise_fact library "$file")"
    [[ -n $library && $(uname -s) == Linux ]] || return 0
    "$python" -I -c 'import ctypes, sys; ctypes.CDLL(sys.argv[1])' "$library" 2>/dev/null ||
        reprise_fail "$file needs the system library $library (Debian, Ubuntu: apt install" \
            "$package). Without root, add a folder that has it to LD_LIBRARY_PATH."
}

reprise_compile() (
    local file=$1 venv=$2 package=$3 variables
    local install=(reprise_pip "$venv" install -c "$venv/constraints.txt")
    grep -v "^$package==" "$file" >"$venv/before-compiling.txt"
    "${install[@]}" -r "$venv/before-compiling.txt" || return
    read -ra variables <<<"$(reprise_fact variables "$file")"
    export "${variables[@]}" PATH="$venv/bin:$PATH" "MAKEFLAGS=-j$(nproc)"
    # No cache: a wheel from it could have been built against another version of the framework.
    "${install[@]}" --no-build-isolation --no-cache-dir -r "$file"
)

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

# Refuses a folder that this script did not make. Release 0.1 left no marker, only a stamp.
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
        "$python" -I -m venv "$(cd "$venv" && pwd -P)"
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
        python=$(reprise_get_python "$(reprise_fact python "$file")") || exit
        # If only its Python was gone, with a deleted cache, the environment now works again.
        reprise_is_installed "$venv" "$file" && return
        reprise_check_library "$file" "$python"
        reprise_create "$python" "$venv" || reprise_fail "cannot create $venv."
    fi
    local pip=(reprise_pip "$venv")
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
        local way_on="Check the network, a proxy and pip's index-url, or run \`bash run.sh fetch\`"
        reprise_explain_failure "$log" "$way_on on a machine with a network that shares this folder." >&2
        reprise_fail "pip could not install $file; see $log. Mend that, then run the command again."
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

# Drops the variables that belong to another Python environment, such as a cluster's module, a
# vendor's container or a notebook sets them. CANN's own modules stay on PYTHONPATH.
reprise_isolate() {
    local entries entry root cann_path=''
    IFS=: read -ra entries <<<"${PYTHONPATH:-}"
    for entry in ${entries[@]+"${entries[@]}"}; do
        for root in "${ASCEND_HOME_PATH:-}" "${ASCEND_TOOLKIT_HOME:-}" "${ASCEND_OPP_PATH:-}"; do
            if [[ -n $root && $entry == "${root%/}"/* ]]; then
                cann_path+=${cann_path:+:}$entry
                break
            fi
        done
    done
    unset PYTHONPATH PYTHONHOME PYTHONPLATLIBDIR PYTHONEXECUTABLE __PYVENV_LAUNCHER__ PYTHONUSERBASE
    unset PYTHONSAFEPATH PYTHONOPTIMIZE PYTHONINSPECT PYTHONWARNINGS SETUPTOOLS_USE_DISTUTILS
    # Each of these can name a package or a build that the environment lacks.
    unset MPLBACKEND TF_USE_LEGACY_KERAS KERAS_BACKEND PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION
    [[ -z $cann_path ]] || export PYTHONPATH=$cann_path
}

# Sets PYTHON, unless it is set, to the app's environment with the named files installed.
reprise_setup() {
    local app file base name='' files=()
    app=$(CDPATH='' cd "$1" && pwd)
    shift
    if [[ -n ${PYTHON:-} ]]; then
        command -v "$PYTHON" >/dev/null || reprise_fail "PYTHON=$PYTHON is not a program."
        unset REPRISE_VENV
        return
    fi
    reprise_isolate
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
        REPRISE_VENV="$(CDPATH='' cd "$REPRISE_VENVS" && pwd)/$(basename "$app")${name:+-$name}"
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
