#!/usr/bin/env bash
# Runs pip with the user's mirrors, and without the settings that would break an app's environment.

# The settings that say where packages come from, how to get there, and whether to cache and
# compile. Others, such as user, target, no-deps or constraint, are meant for other environments.
REPRISE_PIP_SETTINGS='INDEX_URL PYPI_URL EXTRA_INDEX_URL NO_INDEX FIND_LINKS TRUSTED_HOST CERT
    CLIENT_CERT PROXY TIMEOUT DEFAULT_TIMEOUT RETRIES RESUME_RETRIES KEYRING_PROVIDER USE_FEATURE
    USE_DEPRECATED CACHE_DIR NO_CACHE_DIR COMPILE NO_COMPILE'

reprise_is_pip_setting_used() {
    local name=${1#PIP_} value=$2
    [[ $REPRISE_PIP_SETTINGS =~ (^|[[:space:]])"$name"($|[[:space:]]) ]] || return
    # Of pip's optional behaviours, only those about certificates.
    [[ $name != USE_* || $value == truststore || $value == legacy-certs ]]
}

# Prints the places of pip.conf, as pip's manual lists them. A later one overrides an earlier one.
reprise_list_pip_files() {
    local venv=$1 user_folder=${XDG_CONFIG_HOME:-~/.config}
    [[ ${PIP_CONFIG_FILE:-} != /dev/null ]] || return 0
    tr : '\n' <<<"${XDG_CONFIG_DIRS:-/etc/xdg}" | sed 's|$|/pip/pip.conf|'
    printf '%s\n' /etc/pip.conf '/Library/Application Support/pip/pip.conf'
    if [[ ! -e ${PIP_CONFIG_FILE:-} ]]; then
        printf '%s\n' ~/.pip/pip.conf "$user_folder/pip/pip.conf" \
            ~/'Library/Application Support/pip/pip.conf'
    fi
    printf '%s\n' "$venv/pip.conf" "${PIP_CONFIG_FILE:-}"
}

# Prints what those files set for `pip install`, as PIP_NAME=VALUE.
# pip itself is not asked, since a machine without it needs its mirror too.
reprise_read_pip_files() {
    local file
    reprise_list_pip_files "$1" | while read -r file; do
        if [[ -f $file && -r $file ]]; then
            cat "$file"
            echo
        fi
    done | awk '
        function trim(text) { gsub(/^[ \t]+|[ \t\r]+$/, "", text); return text }
        { line = trim($0); indent = match($0, /[^ \t]/) }
        line == "" || line ~ /^[#;]/ { next }
        name != "" && indent > name_indent {
            values[section, name] = trim(values[section, name] " " line)
            next
        }
        line ~ /^\[/ { section = substr(line, 2, index(line, "]") - 2); name = ""; next }
        match(line, /[=:]/) {
            value = trim(substr(line, RSTART + 1))
            name = toupper(trim(substr(line, 1, RSTART - 1)))
            sub(/^--/, "", name)
            gsub(/-/, "_", name)
            name_indent = indent
            names[name]
            values[section, name] = value
        }
        END {
            for (name in names) {
                value = values["install", name]
                if (value == "") value = values["global", name]
                if (value != "") print "PIP_" name "=" value
            }
        }'
}

# Leaves the settings above in variables, and hides all others from pip. Call it in a subshell.
reprise_filter_pip_settings() {
    local venv=$1 from_files name value
    from_files=$(reprise_read_pip_files "$venv")
    for name in "${!PIP_@}"; do
        reprise_is_pip_setting_used "$name" "${!name}" || unset "$name"
    done
    # pip has two names for these, and a variable under either one overrides the files.
    [[ -z ${PIP_PYPI_URL:-} ]] || export PIP_INDEX_URL=${PIP_INDEX_URL:-$PIP_PYPI_URL}
    [[ -z ${PIP_DEFAULT_TIMEOUT:-} ]] || export PIP_TIMEOUT=${PIP_TIMEOUT:-$PIP_DEFAULT_TIMEOUT}
    unset PIP_PYPI_URL PIP_DEFAULT_TIMEOUT
    while read -r value; do
        name=${value%%=*}
        name=${name/PYPI_URL/INDEX_URL}
        name=${name/DEFAULT_TIMEOUT/TIMEOUT}
        value=${value#*=}
        if [[ -n $name ]] && reprise_is_pip_setting_used "$name" "$value" && [[ -z ${!name:-} ]]; then
            export "$name=$value"
        fi
    done <<<"$from_files"
    export PIP_CONFIG_FILE=/dev/null PIP_DISABLE_PIP_VERSION_CHECK=1
}

# reprise_pip VENV WORD...   With -I, no file in the current folder is taken for a module.
# It gets no input, since its question for a login would go to the log and wait there unseen.
reprise_pip() (
    reprise_filter_pip_settings "$1"
    "$1/bin/python" -I -m pip "${@:2}" </dev/null
)

# Prints the lines of a log that tell why a download or an install failed, and then the way on.
# pip reports a network that is down as a package that does not exist, so that is looked for first.
reprise_explain_failure() {
    local log=$1 way_on_offline=$2 pattern remedy
    local untrusted='CERTIFICATE_VERIFY_FAILED|SSL certificate problem|invalid peer certificate'
    untrusted+='|certificate.* (is not trusted|verif)|cannot verify .*certificate'
    local refused='(HTTP error|HTTP Error|status client error \(|error:|ERROR) ?40[137]'
    refused+='|40[137] (Error|Client Error)|User for .*:|Authentication Failed'
    local unreachable='Retrying \(Retry\(total=0|ProxyError|NewConnectionError|timed out|dns error'
    unreachable+='|[Ff]ailed to (connect|establish)|[Cc]ould not (resolve|connect)|unable to resolve'
    unreachable+='|Connection (refused|reset)|Network is unreachable|urlopen error|IncompleteRead'
    local not_the_network='ResolutionImpossible|subprocess-exited-with-error|DO NOT MATCH THE HASHES'
    if pattern='No space left on device|Disk quota exceeded' && grep -Eq "$pattern" "$log"; then
        remedy='A disk is full. Free some space, or set REPRISE_VENVS, REPRISE_CACHE and TMPDIR'
        remedy+=' to folders on another disk.'
    elif grep -Eq "$not_the_network" "$log"; then
        pattern=''
    elif pattern=$untrusted && grep -Eq "$pattern" "$log"; then
        remedy="The server's certificate is not trusted. Set PIP_CERT and SSL_CERT_FILE to a file"
        remedy+=" with your site's certificates."
    elif pattern=$refused && grep -Eq "$pattern" "$log"; then
        remedy='The server or a proxy refused access. Check the login in its address.'
    elif pattern=$unreachable && grep -Eq "$pattern" "$log"; then
        remedy="The server cannot be reached. $way_on_offline"
    elif pattern='\(from versions: none\)' && grep -Eq "$pattern" "$log"; then
        remedy="pip's index offers no build of that package for this machine. Check pip's"
        remedy+=' index-url and no-index settings, and that the index lets you in.'
    else
        pattern=''
    fi
    if [[ -n $pattern ]]; then
        grep -E "$pattern" "$log" | tail -n 1 | cut -c 1-500
        grep -E '^ERROR: No matching distribution' "$log" || :
        echo "$remedy"
    else
        # From the first error on: a build's own output and a conflict's parties follow it.
        awk '/^ *(ERROR|error)[: ]/ { has_failed = 1 } has_failed && NF' "$log" | grep . | tail -n 25 ||
            tail -n 5 "$log"
    fi
}
