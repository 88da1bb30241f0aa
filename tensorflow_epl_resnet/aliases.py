"""Where the names of earlier releases are now. common/alias_hook.py reads this."""

from typing import Any

ALIASES = {
    "benchmark": "commands.benchmark",
    "benchmark.measure": "commands.benchmark.run",
    "comparison": "commands.comparison",
    "doctor": "commands.doctor",
    "doctor.examine": "commands.doctor.run",
    "evaluation": "engine.evaluation",
    "evaluation.eval_command": "commands.evaluate.evaluate",
    "evaluation.in_step": "dataloading.loader.padded_batches",
    "evaluation.score": "engine.evaluation.evaluate",
    "exporting": "deploy.exporting",
    "exporting.export_command": "commands.export.export",
    "launch": "distributed.launch",
    "loader": "dataloading.loader",
    "mock": "commands.mock",
    "model": "modeling.resnet",
    "prediction": "commands.predict",
    "runtime": "distributed.process_group",
    "runtime.Group": "distributed.process_group.ProcessGroup",
    "runtime.join": "distributed.process_group.init",
    "sources": "deploy.weight_loader",
    "state": "engine.checkpointing",
    "state.resumed_config": "aliases.resumed_config",
    "state.save": "engine.checkpointing.save_checkpoint",
    "step": "engine.optimizers",
    "training": "commands.train",
}


def resumed_config(config: Any, last: Any, data: Any) -> Any:
    from common.run.run_folder import check_same_training
    from tensorflow_epl_resnet.engine.checkpointing import inherit_settings

    config = inherit_settings(config, last)
    check_same_training(config, last.manifest, data.identity())
    return config
