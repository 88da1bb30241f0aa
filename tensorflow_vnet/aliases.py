"""Where the names of earlier releases are now. common/alias_hook.py reads this."""

from typing import Any

ALIASES = {
    "benchmark": "commands.benchmark",
    "benchmark.compare": "commands.benchmark.run",
    "cases": "dataloading.cases",
    "cases.load": "dataloading.cases.load_splits say=info",
    "device": "distributed.device",
    "doctor": "commands.doctor",
    "doctor.examine": "commands.doctor.run",
    "evaluation": "engine.evaluation",
    "evaluation.eval_command": "commands.evaluate.evaluate",
    "evaluation.summarise": "aliases.summarise",
    "exporting": "deploy.exporting",
    "exporting.export_command": "commands.export.export",
    "grid": "dataloading.grid",
    "inference": "deploy.inference",
    "launch": "distributed.launch",
    "losses": "modeling.losses",
    "model": "modeling.vnet",
    "optimizers": "engine.optimizers",
    "pictures": "engine.figures",
    "pictures.sections": "engine.figures.report_sections tally=meter",
    "prediction": "commands.predict",
    "runtime": "distributed.process_group",
    "runtime.Group": "distributed.process_group.ProcessGroup",
    "runtime.join": "distributed.process_group.init",
    "sample": "dataloading.sample",
    "scores": "engine.scores",
    "scores.Tally": "engine.scores.SegmentationMetrics",
    "scripts": "commands.scripts",
    "sources": "deploy.weight_loader",
    "sources.Source": "deploy.weight_loader.Weights",
    "state": "engine.checkpointing",
    "state.Data": "dataloading.splits.Data",
    "state.load_data": "dataloading.splits.load_data",
    "state.save": "engine.checkpointing.save_checkpoint",
    "step": "engine.step",
    "step.Step": "engine.step.TrainStep",
    "task": "dataloading.task",
    "training": "commands.train",
    "volumes": "dataloading.volumes",
}


def summarise(config: Any, group: Any, tally: Any, skipped: int, **facts: Any) -> dict[str, Any]:
    from common.run import summaries
    from tensorflow_vnet import APP, PACKAGES

    facts |= {"device": group.device, "processes": group.size, "warnings": group.warnings}
    metrics = tally.scores() if tally else {}
    summary = summaries.summarise(config, APP, PACKAGES, metrics=metrics, **facts)
    summary["engine"] = group.engine
    return summary | ({"skipped_files": skipped} if config.skip_bad_files else {})
