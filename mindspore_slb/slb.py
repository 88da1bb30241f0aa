"""SLB for a network of your own: `create_slb("W1").apply(network)`. The README has an example."""

from mindspore_slb.modeling.slb import create_slb, end_search, hard_weights, set_temperature

__all__ = ["create_slb", "end_search", "hard_weights", "set_temperature"]
