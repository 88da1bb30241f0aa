"""The packed .slb file. Reading it needs no MindSpore, so `Classifier` can run one."""
