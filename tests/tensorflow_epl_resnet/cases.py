"""The keys of each case that the workers train; `split` is the strategy."""

SHARDED = {"zero.level": "v1", "split": True}
TOGETHER = SHARDED | {"gradient_checkpoint.type": "auto", "pipeline.num_micro_batch": 2}
CASES = {
    "replicate": {},
    "one group, summed": {
        "communication.max_splits": 1,
        "communication.gradients_reduce_method": "sum",
        "pipeline.num_micro_batch": 2,
        "split": True,
    },
    "zero v0 and collection": {"zero.level": "v0", "gradient_checkpoint.type": "collection"},
    "zero v1": {"zero.level": "v1"},
    "split": {"split": True},
    "together": TOGETHER,
    "together in bfloat16": TOGETHER | {"amp.level": "o1", "amp.dtype": "bfloat16"},
    "float16 transfer": {"communication.fp16": True},
    "together with amp": TOGETHER | {"amp.level": "o1", "communication.fp16": True},
}

MICRO_BATCHES = 4
_STAGED = {"pipeline.num_micro_batch": MICRO_BATCHES}
_AUTO = _STAGED | {"auto.auto_parallel": True}
# The workers add the number of stages. `scopes` cuts by scopes, across a skip connection.
PIPELINES = {
    "PreferBackward": _AUTO,
    "PreferForward": _AUTO | {"pipeline.strategy": "PreferForward"},
    "PreferBackwardOptimizer": _AUTO | {"pipeline.strategy": "PreferBackwardOptimizer"},
    "recomputed and summed": _AUTO
    | {"gradient_checkpoint.type": "auto", "communication.gradients_reduce_method": "sum"},
    "amp": _AUTO | {"amp.level": "o1", "communication.fp16": True},
    "bfloat16": _AUTO | {"amp.level": "o1", "amp.dtype": "bfloat16"},
    "scopes": _STAGED | {"scopes": True},
}
