"""The original's names for its networks, and the weights that they start from."""

import sys
from pathlib import Path
from typing import NamedTuple

from common import watchdog
from common.errors import UsageError
from common.files import locate_cache
from common.images.tuning.pretrained import fetch_pretrained
from pytorch_fixres_npu.config import PNASNET, Config

DEFAULT = "IGAM_Resnext101_32x48d"  # of main_finetune.py
# The hub lacks these. The file's name ends with the start of its SHA-256.
WIDEST = "https://download.pytorch.org/models/ig_resnext101_32x48-3e41cc8a.pth"
# The endings of timm's former names for EfficientNet's weights, and today's tags for them.
_TAG_OF_ENDING = {"_ap": ".ap_in1k", "_ns": ".ns_jft_in1k", "_ns_475": ".ns_jft_in1k_475"}


class OriginalNetwork(NamedTuple):
    model: str  # as timm spells it, perhaps with a tag
    weights: str  # that the original starts from, as a value of --pretrained
    preprocessing: dict[str, object]  # the settings in which the original differs from timm


def _modernise_efficientnet_name(name: str) -> str:
    """Return today's name for one of timm's former names, such as tf_efficientnet_b0_ap."""
    for ending, tag in _TAG_OF_ENDING.items():
        if name.endswith(ending):
            return name.removesuffix(ending) + tag
    return name


def find(config: Config) -> OriginalNetwork | None:
    """Return the network that --model stands for, if that is one of the original's names."""
    name = config.model.lower()
    if name == "efficientnet":
        model = _modernise_efficientnet_name(config.efficientnet_models)
        return OriginalNetwork(model, weights=model, preprocessing={})
    if name == "pnasnet":
        preprocessing = {"interpolation": "bilinear", "crop_fraction": 0.875}
        return OriginalNetwork(PNASNET, f"{PNASNET}.tf_in1k", preprocessing)
    if name.startswith("igam_"):  # a ResNeXt that was pretrained on Instagram's images
        model = name.removeprefix("igam_")
        weights = WIDEST if name == DEFAULT.lower() else f"{model}.fb_wsl_ig1b_ft_in1k"
        return OriginalNetwork(model, weights, preprocessing={})
    return None


@watchdog.suspend_timeout()
def fetch_weights(name: str) -> Path:
    """Return the file of --pretrained, which is downloaded on first use."""
    # All weights but those of the widest ResNeXt are on the hub, or are a local file.
    if name != WIDEST:
        return fetch_pretrained(name)
    from torch.hub import download_url_to_file

    path = locate_cache() / name.rpartition("/")[2]
    if path.exists():
        return path
    print(f"Downloading {name} (3.3 GB)", file=sys.stderr)
    path.parent.mkdir(parents=True, exist_ok=True)
    _, _, digest_start = path.stem.rpartition("-")
    try:
        download_url_to_file(name, str(path), hash_prefix=digest_start)
    except (OSError, RuntimeError) as error:
        raise UsageError(
            f"cannot download {name} ({error}). Save it, and give it as --checkpoint."
        ) from error
    return path
