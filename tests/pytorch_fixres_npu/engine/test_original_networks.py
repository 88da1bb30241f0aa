"""The original's other networks, by their names and shapes. No large weights are read."""

import hashlib
from pathlib import Path

import pytest
import timm
import torch

from common.errors import UsageError
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.commands import softmax
from pytorch_fixres_npu.deploy import original_networks
from pytorch_fixres_npu.modeling import fine_tuning, networks


@pytest.mark.parametrize(
    ("flags", "weights", "millions", "trained", "moving"),
    [
        ("", original_networks.WIDEST, 828.4, ["fc"], ["layer4.2.bn3"]),
        (
            "--architecture IGAM_Resnext101_32x16d",
            "timm/resnext101_32x16d.fb_wsl_ig1b_ft_in1k",
            194.0,
            ["fc"],
            ["layer4.2.bn3"],
        ),
        (
            "--architecture EfficientNet",
            "timm/tf_efficientnet_b0.ap_in1k",
            5.3,
            ["classifier"],
            ["bn2"],
        ),
        (
            "--architecture EfficientNet --EfficientNet-models tf_efficientnet_b1_ns",
            "timm/tf_efficientnet_b1.ns_jft_in1k",
            7.8,
            ["classifier"],
            ["bn2"],
        ),
        (
            "--architecture PNASNet",
            "timm/pnasnet5large.tf_in1k",
            86.1,
            ["cell_9", "cell_10", "cell_11", "last_linear"],
            ["cell_9", "cell_10", "cell_11", "head_drop"],
        ),
    ],
)
def test_each_network_starts_and_is_tuned_as_in_the_original(
    flags, weights, millions, trained, moving
):
    config = arguments.read(flags.split(), "main_finetune.py")[1]
    with torch.device("meta"):
        network = networks.create(config.model, 1000)
    assert config.pretrained == weights
    assert sum(p.numel() for p in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.06)
    for name in (*trained, *moving):
        network.get_submodule(name)
    assert list(fine_tuning.list_trained_modules(config.model)) == trained
    assert list(fine_tuning.list_modules_in_training_mode(config.model, network)) == moving
    if weights.startswith("timm/"):
        with torch.device("meta"):
            theirs = timm.create_model(weights.removeprefix("timm/")).state_dict()
        assert {n: t.shape for n, t in network.state_dict().items()} == {
            n: t.shape for n, t in theirs.items()
        }


def test_a_checkpoint_replaces_the_download_and_features_keep_the_originals_names():
    for name in ("IGAM_Resnext101_32x48d", "PNASNet"):
        words = f"--architecture {name} --weight-path w.pth --save-path f".split()
        config = arguments.read(words, "main_extract.py")[1]
        assert (config.pretrained, config.checkpoint.name) == (None, "w.pth")
        assert (
            softmax.name_files(Path(), config.model, "v1")["softmax"].name == f"{name}_softmax.npy"
        )
    with torch.device("meta"):
        weights = networks.create("ResNeXt101_32x48d", 1000).state_dict()
    assert networks.recognise(weights) == "ResNeXt101_32x48d"


def test_the_widest_weights_are_downloaded_once_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    served = tmp_path / f"w-{hashlib.sha256(b'whole').hexdigest()[:8]}.pth"
    monkeypatch.setattr(original_networks, "WIDEST", served.as_uri())
    served.write_bytes(b"cut")
    with pytest.raises(UsageError, match="give it as --checkpoint"):
        original_networks.fetch_weights(served.as_uri())
    for content in (b"whole", b"never read"):
        served.write_bytes(content)
        assert original_networks.fetch_weights(served.as_uri()).read_bytes() == b"whole"
