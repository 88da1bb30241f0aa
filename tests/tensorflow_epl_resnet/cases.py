"""The keys of each case that the workers train; `split` is the strategy."""

SHARDED = {"zero.level": "v1", "split": True}
TOGETHER = SHARDED | {"gradient_checkpoint.type": "auto", "pipeline.num_micro_batch": 2}
_SUM = {"communication.gradients_reduce_method": "sum"}
_MARKED, _RECOMPUTED = ({"gradient_checkpoint.type": kind} for kind in ("collection", "auto"))
_AMP, _TRANSFER = {"amp.level": "o1"}, {"communication.fp16": True}
_BFLOAT16, _V0 = _AMP | {"amp.dtype": "bfloat16"}, {"zero.level": "v0"}
CASES = {
    "replicate": {},
    "one group, summed": _SUM
    | {"communication.max_splits": 1, "pipeline.num_micro_batch": 2, "split": True},
    "zero v0 and collection": _V0 | _MARKED,
    "zero v1": {"zero.level": "v1"},
    "split": {"split": True},
    "together": TOGETHER,
    "together in bfloat16": TOGETHER | _BFLOAT16,
    "float16 transfer": _TRANSFER,
    "together with amp": TOGETHER | _AMP | _TRANSFER,
    "the other kinds in bfloat16": TOGETHER | _V0 | _MARKED | _SUM | _TRANSFER | _BFLOAT16,
    "zero v0 with amp": TOGETHER | _V0 | _SUM | _AMP,
    "collection with amp": SHARDED | _MARKED | _SUM | _AMP,
}

MICRO_BATCHES = 4
_STAGED = {"pipeline.num_micro_batch": MICRO_BATCHES}
_AUTO = _STAGED | {"auto.auto_parallel": True}
# The workers add the number of stages. `scopes` cuts by scopes, across a skip connection.
PIPELINES = {
    "PreferBackward": _AUTO,
    "PreferForward": _AUTO | {"pipeline.strategy": "PreferForward"},
    "PreferBackwardOptimizer": _AUTO | {"pipeline.strategy": "PreferBackwardOptimizer"},
    "recomputed and summed": _AUTO | _RECOMPUTED | _SUM,
    "amp": _AUTO | _AMP | _TRANSFER | _RECOMPUTED,
    "bfloat16": _AUTO | _BFLOAT16 | _TRANSFER | _RECOMPUTED,
    "scopes": _STAGED | {"scopes": True},
}
