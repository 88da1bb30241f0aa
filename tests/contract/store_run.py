"""Make the archive in stored/ of a release's unfinished run. Use the app's own Python:

    python -m tests.contract.store_run APP CHECKOUT NUMBER

The release in CHECKOUT trains for two epochs on the data of release 0.1's archive. The
archive gets the run as it was after one epoch, and the losses that the release found.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

STORED = Path(__file__).with_name("stored")
DATA = "my data"
RECIPE = "tiny.yaml"
SCORES = "scores.json"
# Changes to release 0.1's recipes that keep an archive small.
SMALLER = {
    "tensorflow_vnet": {"base_width": 4},
    "mindspore_slb": {"search": "latent", "optimizer": "AdamW"},
}
# What only a finished run has, and what names the machine.
LEFT_OUT = ("export", "summary.json", "report.html", "tensorboard", "log.json")


def read_loss(folder):
    return json.loads((folder / "summary.json").read_text())["metrics"]["loss"]


def remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def drop_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def store_run(app, checkout, number, home):
    def call(*words):
        variables = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
        variables["REPRISE_CACHE"] = str(home / "cache")
        command = ["bash", checkout / app / "run.sh", *words, "--data", DATA, "--device", "cpu"]
        subprocess.run(command, cwd=home, env=os.environ | variables, check=True)

    run = home / "run"
    shutil.unpack_archive(STORED / f"{app}-1.tar.xz", home)
    shutil.rmtree(run)
    recipe = yaml.safe_load((home / RECIPE).read_text()) | SMALLER.get(app, {})
    (home / RECIPE).write_text(yaml.safe_dump(recipe))
    call("train", "--recipe", RECIPE, "--out", run.name)
    final_loss = read_loss(run)

    (last_checkpoint,) = run.glob("*/1/manifest.json")
    for path in (last_checkpoint.parent, *(run / name for name in LEFT_OUT)):
        remove(path)
    call("eval", "--checkpoint", run.name, "--out", "scored")
    scores = {"losses": {run.name: read_loss(home / "scored")}, "end": final_loss}
    (home / SCORES).write_text(json.dumps(scores))

    with tarfile.open(STORED / f"{app}-{number}.tar.xz", "w:xz") as archive:
        for name in (run.name, RECIPE, SCORES):
            archive.add(home / name, name, filter=drop_owner)


if __name__ == "__main__":
    app, checkout, number = sys.argv[1:]
    with tempfile.TemporaryDirectory() as home:
        store_run(app, Path(checkout).absolute(), number, Path(home))
