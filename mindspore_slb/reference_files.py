"""Reading a recipe that may be one of the reference's YAML files."""

from pathlib import Path
from typing import Any

from common.cli import recipes

# They stand in users' files, and the reference's SLB scripts never read them.
UNREAD = frozenset(
    {"enable_modelarts", "data_url", "train_url", "checkpoint_url", "enable_profiling"}
    | {"load_path", "infer_label", "lars_epsilon", "lars_coefficient", "fp32_ckpt", "run_eval"}
    | {"eval_dataset_path", "parameter_server", "save_best_ckpt", "eval_start_epoch"}
    | {"eval_interval", "enable_cache", "cache_session_id", "device_id", "ckpt_file"}
    | {"network_dataset", "save_graphs", "save_graphs_path", "result_path", "label_path"}
    | {"pretrain_epoch_size", "all_reduce_fusion_config"}
)
_TRANSFORMS = {"cifar10": "cifar10", "imagenet2012": "imagenet"}


def read(schema: type, path: Path) -> dict[str, Any]:
    """The settings of the file's first document; later ones are help texts."""
    written = recipes.read_yaml(path, first_of_several=True)
    unread = [key for key in written if key.lower().replace("-", "_") in UNREAD]
    kept = {key: value for key, value in written.items() if key not in unread}
    values = recipes.convert_settings(schema, kept, path)
    return with_transforms(values) | ({"unused": tuple(unread)} if unread else {})


def with_transforms(values: dict[str, Any]) -> dict[str, Any]:
    """In the reference `dataset` chooses the transforms, wherever the data is."""
    if values.get("dataset") not in _TRANSFORMS:
        return values
    dataset = None if values["dataset"] == "imagenet2012" else values["dataset"]
    return {"transforms": _TRANSFORMS[values["dataset"]], **values, "dataset": dataset}
