"""Where the names of earlier releases are now. common/alias_hook.py reads this."""

from dataclasses import replace
from typing import Any

ALIASES = {
    "benchmark": "commands.benchmark",
    "benchmark.measure": "commands.benchmark.run",
    "calibration": "engine.calibration",
    "callbacks": "engine.callbacks",
    "charts": "engine.charts",
    "cifar": "dataloading.cifar",
    "comparison": "commands.comparison",
    "data": "dataloading.splits",
    "data.for_scoring": "dataloading.splits.load_for_evaluation ranks=group",
    "data.for_training": "dataloading.splits.load_for_training ranks=group",
    "doctor": "commands.doctor",
    "doctor.examine": "commands.doctor.run",
    "epochs": "engine.trainer",
    "evaluation": "engine.evaluation",
    "evaluation.eval_command": "commands.evaluate.evaluate",
    "exporting": "deploy.exporting",
    "exporting.export_command": "commands.export.export",
    "launch": "distributed.launch",
    "layers": "modeling.layers",
    "loader": "dataloading.loader",
    "model": "modeling.resnet",
    "packing": "deploy.packing",
    "prediction": "commands.predict",
    "quant_types": "modeling.quant_types",
    "quant_types.FLOAT": "config.FLOAT",
    "quant_types.QUANT_TYPES": "config.QUANT_TYPES",
    "quant_types.QuantType": "config.QuantType",
    "runtime": "distributed.process_group",
    "runtime.Group": "distributed.process_group.ProcessGroup",
    "runtime.join": "distributed.process_group.init",
    "schedules": "engine.schedules",
    "sources": "deploy.weight_loader",
    "sources.Source": "deploy.weight_loader.Weights",
    "state": "engine.checkpointing",
    "state.resumed_config": "aliases.resumed_config",
    "state.save": "engine.checkpointing.save_checkpoint",
    "step": "engine.optimizers",
    "training": "commands.train",
    "transforms": "dataloading.transforms",
}


def resumed_config(config: Any, last: Any, data: Any, group: Any) -> Any:
    from common.run.run_folder import check_same_training
    from mindspore_slb.engine.checkpointing import inherit_settings

    config = inherit_settings(config, last)
    check_same_training(replace(config, replicas=group.size), last.manifest, data.identity())
    return config
