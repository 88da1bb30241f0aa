#!/usr/bin/env bash
# Gets uv, which can download a Python. It comes from the user's package index, as a wheel whose
# digest is pinned here, and needs neither pip nor a Python.

# The version of requirements-dev.txt. The digests are those that PyPI lists for it.
REPRISE_UV_VERSION=0.13.15

# Prints the platform tags of the wheel for this machine, and its SHA-256.
reprise_choose_uv_wheel() {
    case "$(uname -s)-$(uname -m)" in
    Linux-x86_64)
        echo manylinux2014_x86_64.manylinux_2_17_x86_64 \
            58264a947daa2a6da71cd7d63542c0cb3369e70aec905fa13d936d7c67c93b28
        ;;
    Linux-aarch64)
        echo manylinux2014_aarch64.manylinux_2_17_aarch64.musllinux_1_1_aarch64 \
            90cdd39dec3db716a6cfcc3b90747c380c47ec5b5996f3c68df472f58ec34e77
        ;;
    Darwin-arm64)
        echo macosx_11_0_arm64 ad07db18d9b73584fdd080232756121175c8444f09a1c2198c5652f5ff28a796
        ;;
    *) return 1 ;;
    esac
}

# Writes what is at an address to the standard output, with whichever program the machine has.
reprise_download() {
    local url=$1 seconds=${PIP_TIMEOUT:-30}
    if [[ $url != http*://* ]]; then
        cat "${url#file://}"
    elif command -v curl >/dev/null; then
        curl --fail --silent --show-error --location --netrc-optional --connect-timeout "$seconds" \
            --speed-time "${seconds%.*}" ${PIP_CERT:+--cacert "$PIP_CERT"} "$url"
    elif command -v wget >/dev/null; then
        wget --tries 1 --timeout "$seconds" --progress dot:giga --output-document - \
            ${PIP_CERT:+--ca-certificate "$PIP_CERT"} "$url"
    elif command -v python3 >/dev/null; then
        env ${PIP_CERT:+"SSL_CERT_FILE=$PIP_CERT"} python3 -I -c 'import sys, urllib.request
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1], timeout=float(sys.argv[2])).read())
' "$url" "$seconds"
    else
        echo "error: a download needs curl, wget or python3. Install one of them." >&2
        return 1
    fi
}

# Prints the address that a link on a page stands for.
reprise_resolve_link() {
    local folder=${1%/*} link=${2#./}
    if [[ $link == *://* ]]; then
        echo "$link"
    elif [[ $link == /* && $folder =~ ^[a-z]+://[^/]* ]]; then
        echo "${BASH_REMATCH[0]}$link"
    else
        while [[ $link == ../* ]]; do
            link=${link#../}
            folder=${folder%/*}
        done
        echo "$folder/$link"
    fi
}

# Prints the address of a wheel of uv, from the first of pip's sources that has it.
reprise_locate_wheel() {
    local name=$1 pages indexes=() index page link
    read -ra pages <<<"${PIP_FIND_LINKS:-}"
    if [[ ! ${PIP_NO_INDEX:-} =~ ^(1|[Yy]|[Tt]|[Oo][Nn]) ]]; then
        read -ra indexes <<<"${PIP_INDEX_URL:-https://pypi.org/simple} ${PIP_EXTRA_INDEX_URL:-}"
    fi
    for index in ${indexes[@]+"${indexes[@]}"}; do
        pages+=("${index%/}/uv/")
    done
    for page in ${pages[@]+"${pages[@]}"}; do
        if [[ -f ${page#file://}/$name ]]; then
            echo "$page/$name"
            return
        fi
        [[ ! -d ${page#file://} ]] || page=${page%/}/index.html
        [[ $page == http*://* || -f ${page#file://} ]] || continue
        if link=$(reprise_download "$page" | grep -o "href=[\"'][^\"']*$name" | sed -n '1s/^href=.//p') &&
            [[ -n $link ]]; then
            reprise_resolve_link "$page" "$link"
            return
        fi
    done
    echo "error: none of pip's sources offers $name." >&2
    return 1
}

# Any pip is preferred, since it knows every kind of mirror and login.
reprise_download_uv_wheel() {
    local wheel=$1 tags=$2 python url
    for python in python3 python; do
        if "$python" -I -c 'import sys, pip, ssl; sys.exit(sys.version_info < (3, 8))' 2>/dev/null; then
            "$python" -I -m pip download --no-deps --only-binary :all: --platform "${tags%%.*}" \
                --dest "$(dirname "$wheel")" "uv==$REPRISE_UV_VERSION" </dev/null
            return
        fi
    done
    url=$(reprise_locate_wheel "$(basename "$wheel")") && reprise_download "$url" >"$wheel"
}

reprise_check_digest() {
    local file=$1 expected=$2 digest
    digest=$(sha256sum <"$file" 2>/dev/null || shasum -a 256 <"$file")
    [[ ${digest%% *} != "$expected" ]] || return 0
    echo "error: $(basename "$file") is not the file that PyPI published, so it is not run." >&2
    return 1
}

# Writes one file of a zip archive to the standard output.
reprise_unzip() {
    local archive=$1 member=$2 name_offset header_bytes=30
    if command -v unzip >/dev/null; then
        unzip -p "$archive" "$member"
        return
    fi
    # Small systems have only gzip. It unpacks the entry that its input starts with, checks it, and
    # warns of the rest with status 2.
    name_offset=$(LC_ALL=C grep -aboF "$member" "$archive" | sed -n '1s/:.*//p')
    gzip -dc < <(tail -c "+$((name_offset - header_bytes + 1))" "$archive") || (($? == 2))
}

# Puts the program at a path, whole or not at all.
reprise_get_uv() (
    local uv=$1 tags digest scratch wheel
    if ! read -r tags digest < <(reprise_choose_uv_wheel); then
        echo "error: Reprise knows no build of uv for $(uname -sm)." >&2
        return 1
    fi
    mkdir -p "$(dirname "$uv")" && scratch=$(mktemp -d "$uv.XXXXXX") || return
    trap 'rm -rf "$scratch"' EXIT
    wheel="$scratch/uv-$REPRISE_UV_VERSION-py3-none-$tags.whl"
    reprise_download_uv_wheel "$wheel" "$tags" &&
        reprise_check_digest "$wheel" "$digest" &&
        reprise_unzip "$wheel" "uv-$REPRISE_UV_VERSION.data/scripts/uv" >"$scratch/uv" &&
        chmod +x "$scratch/uv" &&
        "$scratch/uv" --version &&
        mv "$scratch/uv" "$uv"
)
