"""Where the names of earlier releases are now. common/alias_hook.py reads this."""

from typing import Any

ALIASES = {
    "architectures": "modeling.architectures",
    "benchmark": "commands.benchmark",
    "benchmark.compare": "commands.benchmark.run",
    "dali": "dataloading.dali",
    "doctor": "commands.doctor",
    "doctor.examine": "commands.doctor.run",
    "engines": "deploy.engines",
    "evaluation": "engine.evaluation",
    "evaluation.eval_command": "commands.evaluate.evaluate",
    "exporting": "deploy.exporting",
    "exporting.export_command": "commands.export.export",
    "int8": "deploy.int8",
    "launch": "distributed.launch",
    "loader": "dataloading.loader",
    "meters": "engine.meters",
    "model": "modeling.resnet",
    "model.Weights": "modeling.resnet.StateDict",
    "optimizers": "engine.optimizers",
    "precision": "engine.precision",
    "prediction": "commands.predict",
    "profiler": "engine.profiler",
    "program": "engine.program",
    "quantisation": "modeling.quantisation",
    "runtime": "distributed.process_group",
    "runtime.Group": "distributed.process_group.ProcessGroup",
    "runtime.join": "distributed.process_group.init",
    "serving": "commands.inference",
    "serving_config": "commands.inference_config",
    "sources": "deploy.weight_loader",
    "sources.Source": "deploy.weight_loader.Weights",
    "sparsity": "modeling.sparsity",
    "state": "engine.checkpointing",
    "state.resumed_config": "aliases.resumed_config",
    "state.save": "engine.checkpointing.save_checkpoint built=trainer",
    "training": "commands.train",
    "transforms": "dataloading.transforms",
    "weight_files": "deploy.weight_files",
}


def resumed_config(config: Any, last: Any, data: Any, group: Any) -> Any:
    from common.run.run_folder import check_same_training
    from paddle_resnet.engine.checkpointing import inherit_settings

    config = inherit_settings(config, last, group)
    check_same_training(config, last.manifest, data.identity())
    return config
