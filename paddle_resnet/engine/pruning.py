"""Choosing the 2:4 masks with which a training starts.

In 2:4 sparsity, which --asp trains with, two of each four consecutive weights are zero. A mask is
True where a weight stays.
"""

from common.errors import UsageError
from paddle_resnet.deploy.weight_loader import WeightSource
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling import sparsity


def set_up_sparsity(trainer: Trainer, source: WeightSource | None) -> None:
    """With --asp, hold the trained convolutions to 2:4 from now on.

    --prune-model computes new masks. Otherwise the weights must be sparse already, and keep their
    masks. Frozen convolutions stay dense, since they could not make up for their pruning.
    """
    config = trainer.config
    parameters = dict(trainer.network.named_parameters())
    prunable = sparsity.select_prunable(trainer.network.copy_weights())
    trained = {
        name: weight for name, weight in prunable.items() if not parameters[name].stop_gradient
    }
    if not config.asp:
        if trained and sparsity.has_pattern(trained):
            trainer.group.info(
                "These weights are 2:4 sparse. Without --asp their zeros will fill in."
            )
        return

    if not trained:
        raise UsageError("--asp prunes the trained stages, and all are frozen. Unfreeze some.")
    if len(trained) < len(prunable):
        trainer.group.info("The frozen stages are not pruned. --frozen-stages 0 prunes them too.")

    if config.prune_model:
        masks = {name: sparsity.compute_mask(trained[name], config.mask_algo) for name in trained}
    elif sparsity.has_pattern(trained):
        stored_masks = _load_stored_masks(source)
        # Without a stored mask, the weights that are not zero stay.
        masks = {name: stored_masks.get(name, weight != 0) for name, weight in trained.items()}
    else:
        raise UsageError(
            "--asp keeps a 2:4 pattern, and these weights are dense. Add --prune-model."
        )
    trainer.prune(masks)


def _load_stored_masks(source: WeightSource | None) -> sparsity.Masks:
    """Return the masks that were saved with the starting weights, if there are any."""
    if source and source.manifest and sparsity.MASKS_FILE in source.manifest.files:
        return sparsity.load_masks(source.path.parent, source.weights)
    return {}
