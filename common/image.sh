#!/usr/bin/env bash
# The dependency layer of an app's image, on any Debian or Ubuntu base:
#   bash common/image.sh APP_FOLDER [REQUIREMENTS_FILE...]   leaves the environment at /opt/venv
set -euo pipefail
# shellcheck source=common/setup.sh
source "$(dirname "$0")/setup.sh"

packages=(ca-certificates libgomp1)
(reprise_find_python >/dev/null 2>&1) || packages+=(python3 python3-venv)
[[ $* != *horovod* ]] || packages+=(g++ make python3-dev openssh-client)
# torch.compile, the default on a GPU, builds its kernels' launchers at run time.
[[ ${REPRISE_COMPILER:-} != 1 ]] || packages+=(g++ python3-dev)
apt-get update -qq
DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${packages[@]}"
rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

unset PYTHON
export REPRISE_VENVS=/opt/reprise PIP_NO_CACHE_DIR=1
reprise_setup "$@"
ln -sfn "$REPRISE_VENV" /opt/venv
install -d -m 1777 /work
