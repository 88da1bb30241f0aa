#!/usr/bin/env bash
# The dependency layer of an app's image, on any Debian or Ubuntu base:
#   bash common/image.sh APP_FOLDER [REQUIREMENTS_FILE...]   leaves the environment at /opt/venv
set -euo pipefail
# shellcheck source=common/setup.sh
source "$(dirname "$0")/setup.sh"

apt-get update -qq
packages=(ca-certificates libgomp1)
if ! python=$(reprise_find_python 2>/dev/null); then
    # By its version: on Ubuntu 22.04, which NVIDIA's images with cuDNN 8 have, python3 is 3.10.
    python=$(apt-cache pkgnames python3.1 | grep -Ex 'python3\.1[12]' | sort | sed -n 1p) ||
        reprise_fail "BASE has no Python 3.11 or 3.12 to install. Use Debian 12, Ubuntu 22.04 or 24.04."
    packages+=("$python" "$python-venv")
fi
# Horovod is compiled now; torch.compile and CANN compile kernels at run time.
if [[ $* == *horovod* || $* == *-npu.txt* || ${REPRISE_COMPILER:-} == 1 ]]; then
    packages+=(g++ make)
    # A Python that is not the distribution's brings its own headers and library.
    [[ $(command -v "$python" || echo /usr/bin/) != /usr/bin/* ]] || packages+=("$python-dev")
fi
[[ $* != *horovod* ]] || packages+=(openssh-client)
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

unset PYTHON
export REPRISE_VENVS=/opt/reprise PIP_NO_CACHE_DIR=1
reprise_setup "$@"
ln -sfn "$REPRISE_VENV" /opt/venv
install -d -m 1777 /work
