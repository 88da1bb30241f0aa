"""Turning what earlier releases stored into today's form. Nothing else knows their formats."""

import importlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FORMAT_VERSION = 2  # of manifests and of packed files

_RENAMED = {
    "model": ("architecture", "model_arch_name", "net_name", "depth"),
    "image_size": ("input_size", "crop_size", "train_image_size"),
    "lr": ("learning_rate", "lr_max"),
    "schedule": ("lr_scheduler", "lr_decay_mode", "lr_schedule"),
    "crop_scale": ("rand_crop_scale",),
}
_NEW_NAMES = {old: new for new, olds in _RENAMED.items() for old in olds}
RETIRED = frozenset({"folder_rules"})  # settings that stored runs and their recipes still have
_TO_RESUME = {"settings", "data", "epoch", "samples", "seconds", "history"}
_TO_USE = {"network", "preprocessing", "classes", "weights_sha256"}


def settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return stored settings under today's names."""
    current = {name: value for name, value in stored.items() if name not in RETIRED}
    renamed = {_NEW_NAMES.get(name, name): value for name, value in current.items()}
    if "depth" in stored:
        renamed["model"] = f"resnet{stored['depth']}"
    return renamed


def is_whole_without_checksum(stored: Mapping[str, Any]) -> bool:
    """The first manifests have no checksum, so they must agree with themselves."""
    if stored["format_version"] > 1 or "revision" in stored:
        return False
    if stored["kind"] == "export":
        return stored.keys() >= _TO_USE
    is_complete = stored.keys() >= _TO_USE | _TO_RESUME
    return is_complete and stored["history"][-1]["epoch"] == stored["epoch"]


def manifest(stored: dict[str, Any], version: int) -> dict[str, Any]:
    """Return a manifest, or the header of a packed file, of that format version in today's.

    What only one app knows is in that app's own upgrade.py.
    """
    upgraded = stored if version == FORMAT_VERSION else _from_format_1(stored)
    app = stored.get("app", "")
    folder = Path(__file__).parents[1] / app
    # Only an app beside this package is asked, whatever else the file may name.
    if app.isidentifier() and (folder / "recipes").is_dir() and (folder / "upgrade.py").is_file():
        upgraded = importlib.import_module(f"{app}.upgrade").manifest(upgraded, version)
    return upgraded


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    new = {key: value for key, value in stored.items() if key != "revision"}
    new |= {k: settings(stored[k]) for k in ("settings", "network", "preprocessing") if k in stored}
    is_first = stored.get("revision", 1) == 1
    rules: dict[str, Any] = {"score_seen": True}  # they were divided file by file
    if "model" in new["network"]:  # a classifier
        new["held_out"] = stored.get("held_out") and stored["held_out"] | rules
        rules |= {"flip": True, "whole_picture": False, "keep_probe": False}
        new["preprocessing"]["whole_picture"] = False
        pixels = {"alpha": "drop" if is_first else "white", "pixel_range": None}
        new["reading"] = (stored.get("reading") or pixels) | {"is_literal": True}
        if "crop_size" not in stored["preprocessing"]:
            new["preprocessing"].setdefault("crop_fraction", 0.875)
        if "depth" in stored["network"]:
            new["network"].setdefault("resnet_version", "slim")
            method = stored.get("settings", {}).get("communication_gradients_reduce_method")
            rules["averages_micro_batches"] = method == "sum"
        new["inference"] = stored.get("inference") or _inference(new)
    if "settings" in stored:
        new["settings"] |= rules | {"recalibrate_short": not is_first}
        new = {"log": None, "periodic": [], **new}
    return new


def _inference(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Spell out a classifier's `preprocessing`, whose keys tell which kind it is."""
    model, own = stored["network"]["model"], stored["preprocessing"]
    found: dict[str, Any] = {"file": "model.onnx", "input": "images", "crop": "centre_box"}
    size = own.get("eval_image_size") or own["image_size"]
    found |= {"size": size, "resize_to": own.get("resize_short") or size / own["crop_fraction"]}
    scale, mean, std = 1 / 255, own.get("mean"), own.get("std") or own.get("deviation")
    if "resize_short" in own:
        scale, mean, std = (own[f"normalize_{part}"] for part in ("scale", "mean", "std"))
        bits, network = stored.get("weight_bits"), stored["network"]
        found["file"] = model + (".int8.onnx" if bits else ".onnx")
        found |= {"input": "data", "crop": "rounded_box", "layout": network["data_layout"]}
        found["channels"] = network["image_shape"][0]
        found["session_options"] = {"session.x64quantprecision": "1"} if bits == 8 else {}
    elif "resize" in own:
        found |= {"crop": "resize_then_crop", "resize_side": own["resize"]}
        found["resize_to"] = int(found["resize_to"] + 1e-6)
    elif "transforms" in own:
        found["file"] = model + (".int8.onnx" if "activation_ranges" in stored else ".onnx")
        if own["transforms"] == "cifar10":
            found |= {"crop": "fit", "resize_to": 32}
    else:  # the network normalises its input itself
        scale, mean, std = 1, [0] * 3, [1] * 3
    return found | {"mean": [v / scale for v in mean], "std": [v / scale for v in std]}


def is_same_file(name: str, stored: str, now: str) -> bool:
    """Compare two entries of a data index. Old ones of a large set may end before the digest."""
    if stored.endswith(":") and ".parquet/" in name:  # these have only a mean size
        return stored.partition(":")[0] == now.partition(":")[0]
    return now.startswith(stored)


def digests_in(entries: Iterable[str]) -> list[str]:
    """Return the digests in a split of a data index, or none if only a sample has them."""
    found = [entry.rpartition(":")[2] for entry in entries]
    return found if all(found) else []
