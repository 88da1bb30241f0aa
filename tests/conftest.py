import os
from pathlib import Path

import pytest

from common.images.generated import write_sample


@pytest.fixture(scope="session", autouse=True)
def _own_cache_and_no_cluster(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPRISE_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name in [name for name in os.environ if name.startswith("SLURM_")]:
            patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("REPRISE_DATA"):
        pytest.skip("needs real files: make test-release DATA=FOLDER")
    return Path(os.environ["REPRISE_DATA"])


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    root = tmp_path_factory.mktemp("sample")
    write_sample(root, train=5, val=3)
    return root
