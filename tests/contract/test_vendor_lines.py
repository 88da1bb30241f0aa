"""Each command of a vendor's README works, or is refused with what to do instead."""

import os
import subprocess
import sys

import pytest

from common.images.generated import write_sample
from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import ROOT
from tests.contract.test_readmes import read
from tests.contract.vendor_lines import LINES


def write_inputs(app, home):
    if app == "tensorflow_vnet":
        from tensorflow_vnet.dataloading import sample

        sample.write(home / "task", cases=10, tests=2, largest=(14, 16, 12))
    elif app == "mindspore_slb":
        from tests.mindspore_slb.files import USERS_FILE, write_cifar

        (home / "mine.yaml").write_text(USERS_FILE)
        write_cifar(home / "cifar-10-batches-bin" / "data_batch_1.bin", 20)
        write_cifar(home / "cifar-10-verify-bin" / "test_batch.bin", 9)
    else:
        write_sample(home / "photos", train=4, val=2)
    if app == "pytorch_fixres_npu":
        import timm
        import torch

        for file, name in {"ResNet50": "resnet50", "PNASNet": "pnasnet5large"}.items():
            tensors = timm.create_model(name, num_classes=4).state_dict()
            torch.save(
                {"model": {f"module.{k}": v for k, v in tensors.items()}}, home / f"{file}.pth"
            )


@pytest.mark.release
@pytest.mark.parametrize("app", [app.name for app in UNDER_TEST])
def test_the_lines_run_in_their_order(app, tmp_path):
    write_inputs(app, tmp_path)
    faults = []
    for line in LINES[app]:
        first, *rest = words = [word.format(app=ROOT / app) for word in line.words.split()]
        if line.status is None:
            assert read(app, words)[1].model.lower() == "resnext101_32x48d"
            continue
        program = [ROOT / app / first] if first.endswith(".sh") else [ROOT / app / "run.sh", first]
        small = ["--overridden-by", *line.small.split()] if line.small else []
        done = subprocess.run(
            ["bash", *program, *rest, *small],
            cwd=tmp_path,
            env=os.environ | {"PYTHON": sys.executable},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        if done.returncode != line.status or line.shows not in done.stdout:
            faults.append(f"{line.words}\n{done.stdout[-600:]}")
    assert not faults, "\n".join(faults)
