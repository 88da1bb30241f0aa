"""Each release makes runs, from its own commit. Today's code scores, exports and resumes them."""

import io
import shutil
import subprocess
import tarfile
from functools import partial

import numpy as np
import pytest

from common.metrics import flatten_scores
from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT, Command, checkpoints, summary
from tests.contract.test_readmes import write_photos, write_scans
from tools.releases import COMMITS

RELEASES = list(COMMITS)
# Flags in the spellings of those releases.
OWN_DATA = "--recipe own-data --data photos --budget 0.2"
PLANNED = {
    "pytorch_fixres_npu": f"{OWN_DATA} --architecture ResNet18 --input-size 64",
    "mindspore_slb": f"{OWN_DATA} --train-image-size 32",
    "tensorflow_vnet": "--recipe auto --data all --epochs 3 --epoch-steps 3",
}
CASES = [(app, release, "--recipe demo") for app in UNDER_TEST for release in RELEASES]
CASES += [
    (app, release, PLANNED[app.name])
    for app in UNDER_TEST
    for release in RELEASES[1:]
    if app.name in PLANNED
]


# These add up in another order than the releases did, so their last digits differ.
ROUND_DIFFERENTLY = ("tensorflow_vnet", "tensorflow_epl_resnet")


def assert_segmenter_agrees(export, call_release, home):
    import nibabel

    from tensorflow_vnet import Segmenter

    scan = next((home / "new-scans").iterdir())
    call_release("predict", scan, "--checkpoint", export, "--device", "cpu")
    theirs = nibabel.load(home / "predictions" / scan.name).get_fdata()
    assert (Segmenter(export, allow_misfits=True).predict(scan).mask == theirs).mean() >= 0.999


@pytest.mark.release
@pytest.mark.parametrize(("app", "release", "flags"), CASES, ids=lambda v: getattr(v, "name", v))
def test_a_releases_run_is_scored_exported_and_resumed(app, release, flags, tmp_path):
    def call(*words, root=ROOT):
        same_kernels = {"MKL_DEBUG_CPU_TYPE": "5"}  # as the releases chose, so that all round alike
        return Command(app, words, tmp_path, same_kernels, root=root).finish(seconds=900).out

    source = subprocess.check_output(["git", "archive", COMMITS[release]], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        archive.extractall(tmp_path / "release", filter="data")
    (write_photos if app.kind.score == "top1" else write_scans)(tmp_path)
    run, train = tmp_path / "run", ("train", *flags.split(), "--out", "run", "--device", "cpu")
    call(*train, root=tmp_path / "release")
    theirs = summary(run)
    scores = pytest.approx(flatten_scores(theirs["metrics"]), abs=1e-4)

    call("export", "--checkpoint", run, "--out", run / "again")
    for number, weights in enumerate((run, run / "export", run / "again/export")):
        call("eval", "--checkpoint", weights, "--out", number, "--device", "cpu")
        ours = flatten_scores(summary(tmp_path / str(number))["metrics"])
        assert {name: ours[name] for name in flatten_scores(theirs["metrics"])} == scores

    if app.kind.score != "top1":
        assert_segmenter_agrees(run / "export", partial(call, root=tmp_path / "release"), tmp_path)

    def last_weights():
        return app.read_weights(next(checkpoints(run)[-1].glob(f"*{app.weights_suffix}")))

    before = last_weights()
    shutil.rmtree(run / "export")
    if len(checkpoints(run)) > 1:  # without its only checkpoint, a run would start anew
        shutil.rmtree(checkpoints(run)[-1])
    else:
        (run / "summary.json").unlink()
    assert "Resuming" in call(*train)
    if app.name not in ROUND_DIFFERENTLY:
        assert summary(run)["weights_sha256"] == theirs["weights_sha256"]
    # The demos' optimisers divide by the size of a gradient, and so magnify a tiny one's rounding.
    tolerance = 1e-3 if flags == "--recipe demo" else 1e-5
    for name, values in last_weights().items():
        np.testing.assert_allclose(values, before[name], atol=tolerance, err_msg=name)
