"""The keys of each case that the workers train; `split` is the strategy."""

SHARDED = {"zero.level": "v1", "split": True}
TOGETHER = SHARDED | {"gradient_checkpoint.type": "auto", "pipeline.num_micro_batch": 2}
CASES = {
    "replicate": {},
    "one group, summed": {
        "communication.max_splits": 1,
        "communication.gradients_reduce_method": "sum",
        "split": True,
    },
    "zero v0 and collection": {"zero.level": "v0", "gradient_checkpoint.type": "collection"},
    "zero v1": {"zero.level": "v1"},
    "split": {"split": True},
    "together": TOGETHER,
    "float16 transfer": {"communication.fp16": True},
    "together with amp": TOGETHER | {"amp.level": "o1", "communication.fp16": True},
}
