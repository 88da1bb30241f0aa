#!/usr/bin/env bash
# The dependency layer of an app's image, on any Debian or Ubuntu base:
#   bash common/image.sh APP_FOLDER [REQUIREMENTS_FILE...]   leaves the environment at /opt/venv
set -euo pipefail
# shellcheck source=common/setup.sh
source "$(dirname "$0")/setup.sh"

apt-get update -qq
packages=(ca-certificates libgomp1)
headers=''
# A Python that has to be downloaded must not land in root's home, which other users cannot read.
export REPRISE_CACHE=/opt/reprise/cache
if python=$(reprise_find_python); then
    # One that is not the distribution's brings its own headers and library.
    [[ $python != /usr/bin/* ]] || headers=$(basename "$python")-dev
else
    # By its version: on Ubuntu 22.04, which NVIDIA's images with cuDNN 8 have, python3 is 3.10.
    if python=$(apt-cache pkgnames python3.1 | grep -Ex 'python3\.1[12]' | sort | sed -n 1p); then
        packages+=("$python" "$python-venv")
        headers=$python-dev
    else
        packages+=(curl) # for the set-up to download one
    fi
fi
# Horovod is compiled now; torch.compile and CANN compile kernels at run time.
if [[ $* == *horovod* || $* == *-npu.txt* || ${REPRISE_COMPILER:-} == 1 ]]; then
    packages+=(g++ make ${headers:+"$headers"})
fi
[[ $* != *horovod* ]] || packages+=(openssh-client)
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

unset PYTHON
export REPRISE_VENVS=/opt/reprise PIP_NO_CACHE_DIR=1
reprise_setup "$@"
rm -rf "$REPRISE_CACHE/uv"
ln -sfn "$REPRISE_VENV" /opt/venv
install -d -m 1777 /work
