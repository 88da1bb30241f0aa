"""The original's names for its networks, and the weights that they start from."""

import re
import sys
from pathlib import Path

from common import settings, watchdog
from common.errors import UsageError
from common.files import cache_folder
from common.images.tuning.pretrained import fetch_pretrained
from pytorch_fixres_npu.config import PNASNET, Config

DEFAULT = "IGAM_Resnext101_32x48d"  # of main_finetune.py
# The hub lacks these. The file's name ends with the start of its SHA-256.
WIDEST = "https://download.pytorch.org/models/ig_resnext101_32x48-3e41cc8a.pth"
_TAGS = {"_ap": ".ap_in1k", "_ns": ".ns_jft_in1k", "_ns_475": ".ns_jft_in1k_475"}


def _efficientnet(name: str) -> str:
    """Spell one of timm's former names as it does today."""
    return re.sub(f"({'|'.join(_TAGS)})$", lambda ending: _TAGS[ending[0]], name)


def resolved(config: Config) -> Config:
    """Name the model as timm does and, unless other weights are given, the original's weights."""
    name = config.model.lower()
    if name == "efficientnet":
        model = weights = _efficientnet(config.efficientnet_models)
    elif name == "pnasnet":
        model, weights = PNASNET, f"{PNASNET}.tf_in1k"
        config = settings.resolve(
            config, implied={"interpolation": "bilinear", "crop_fraction": 0.875}
        )
    elif name.startswith("igam_"):
        model = name.removeprefix("igam_")
        weights = WIDEST if name == DEFAULT.lower() else f"{model}.fb_wsl_ig1b_ft_in1k"
    else:
        return config
    if settings.get_starting_weights(config) and config.pretrained != "auto":
        return settings.overrule(config, flags={"model": model.partition(".")[0]})
    return settings.overrule(config, flags={"model": model}, implied={"pretrained": weights})


@watchdog.suspend_timeout()
def weights_file(name: str) -> Path:
    """Return the file of --pretrained, which is downloaded on first use."""
    if name != WIDEST:
        return fetch_pretrained(name)
    from torch.hub import download_url_to_file

    if not (path := cache_folder() / name.rpartition("/")[2]).exists():
        print(f"Downloading {name} (3.3 GB)", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            download_url_to_file(name, str(path), path.stem.rpartition("-")[2])
        except (OSError, RuntimeError) as error:
            raise UsageError(
                f"cannot download {name} ({error}). Save it, and give it as --checkpoint."
            ) from error
    return path
