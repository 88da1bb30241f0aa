#!/usr/bin/env bash
# Finds the Python that an environment is made from, or downloads one into Reprise's cache.

# MindSpore and paddle2onnx have no wheels for later ones. The first is the one to download.
REPRISE_PYTHON_VERSIONS='3.11 or 3.12'

# As locate_cache in files.py.
reprise_cache_folder() {
    local folder=${REPRISE_CACHE:-${XDG_CACHE_HOME:-~/.cache}/reprise}
    [[ $folder == /* ]] || folder="$PWD/$folder"
    printf '%s\n' "$folder"
}

# Prints the path of a Python that has one of the versions, venv, and the modules that a build
# from source can lack. The path has no links, since python3 changes its version with the system.
reprise_find_python() {
    local versions=${1:-$REPRISE_PYTHON_VERSIONS} candidate name candidates=()
    local check='import bz2, ctypes, ensurepip, lzma, os, ssl, sys, venv
version = "%d.%d" % sys.version_info[:2]
if sys.implementation.name != "cpython" or version not in sys.argv[1].split():
    sys.exit(1)
print(os.path.realpath(sys.executable))'
    for name in python3.11 python3.12 python3 python; do
        while read -r candidate; do
            candidates+=("$candidate")
        done < <(type -ap "$name")
    done
    candidates+=("$(reprise_cache_folder)"/python/cpython-*/bin/python3)
    for candidate in "${candidates[@]}"; do
        "$candidate" -I -c "$check" "$versions" 2>/dev/null </dev/null && return
    done
    return 1
}

reprise_fail_to_download() {
    local what=$1 versions=$2 log=$3 mirror=$4
    local way_on="Run \`bash run.sh fetch\` on a machine with a network that shares these folders,"
    reprise_explain_failure "$log" "$way_on or set $mirror to a mirror." >&2
    reprise_fail "found no Python $versions with venv, and could not download $what; see $log." \
        "You can also put such a Python on PATH, or set PYTHON to an environment with the requirements."
}

reprise_download_python() (
    local versions=$1 version=${1%% *} cache uv log
    cache=$(reprise_cache_folder)
    uv="$cache/uv/uv-$REPRISE_UV_VERSION"
    log="$cache/python/download.log"
    if ! mkdir -p "$cache/python" 2>/dev/null || [[ ! -w $cache/python ]]; then
        reprise_fail "found no Python $versions with venv, and cannot write to $cache to download" \
            "one. Set REPRISE_CACHE to a folder of yours."
    fi
    reprise_lock "$cache/python/download"
    ! reprise_find_python "$versions" >/dev/null || return 0 # another app's set-up was quicker

    echo "Found no Python $versions with venv. Downloading Python $version with uv into $cache/python, once." >&2
    reprise_filter_pip_settings "$cache/python"
    if [[ -n ${PIP_PROXY:-} && -z ${https_proxy:-}${HTTPS_PROXY:-} ]]; then
        export http_proxy=$PIP_PROXY https_proxy=$PIP_PROXY
    fi
    if ! "$uv" --version >/dev/null 2>&1; then
        reprise_get_uv "$uv" >"$log" 2>&1 || reprise_fail_to_download uv "$versions" "$log" PIP_INDEX_URL
    fi
    # --reinstall replaces a damaged copy. Nothing is written outside the cache.
    "$uv" python install "cpython@$version" --install-dir "$cache/python" --reinstall \
        --no-bin --no-cache --no-progress --system-certs --directory "$cache/python" >"$log" 2>&1 ||
        reprise_fail_to_download one "$versions" "$log" UV_PYTHON_INSTALL_MIRROR
)

# Prints the path of a suitable Python, which is downloaded if the machine has none.
reprise_get_python() {
    local versions=${1:-$REPRISE_PYTHON_VERSIONS}
    reprise_find_python "$versions" && return
    reprise_download_python "$versions" || exit
    reprise_find_python "$versions" ||
        reprise_fail "the Python in $(reprise_cache_folder)/python does not run on this machine." \
            "Put Python $versions on PATH, or set PYTHON to an environment with the requirements."
}
