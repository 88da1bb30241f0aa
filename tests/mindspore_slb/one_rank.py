"""One of two ranks under msrun: trains, and writes what it ends with. Arguments: data, out."""

import json
import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from common import watchdog
from common.logging import Log
from common.metrics import weights_sha256
from common.run.training_state import TrainingState
from mindspore_slb.config import Config
from mindspore_slb.distributed import framework, launch


def train():
    framework.import_mindspore()
    framework.silence_native_errors()
    import mindspore as ms

    from mindspore_slb.dataloading import splits
    from mindspore_slb.distributed import process_group
    from mindspore_slb.engine import train_step
    from mindspore_slb.engine.schedules import Schedule
    from mindspore_slb.engine.training import Training
    from mindspore_slb.modeling import networks
    from tests.mindspore_slb.epochs import train_the_rest

    sample, out = map(Path, sys.argv[1:])
    sizes = {"model": "resnet8", "image_size": 16, "eval_image_size": 16, "batch_size": 5}
    config = Config(
        **sizes, data=sample, out=out, epochs=1, t_schedule="step", transforms="cifar10"
    )
    group = process_group.init(config)

    # The gradient of this weight is 1 on the first rank and 2 on the second.
    dense = ms.nn.Dense(1, 2, "zeros", has_bias=False)
    plain = Config(use_label_smooth=False)
    x = ms.Tensor([[2.0 * (group.rank + 1)]])
    train_step.build_model(plain, dense, 1.0).train_network(x, ms.Tensor([1], ms.int32))

    network = networks.build_for_training(config, 4)
    images = splits.load_for_training(config, group)
    run = Training(config, group, images, Schedule(config, 2), network, TrainingState())

    def digest():
        return weights_sha256({p.name: p.asnumpy() for p in network.get_parameters()})

    report = {"weight_after_one_step": float(dense.weight[0, 0]), "weights_before": digest()}
    log = out / f"{group.rank}.log"
    train_the_rest(run, Log(log))
    first_loss = json.loads(log.read_text().splitlines()[0][5:])["data"]["train.loss"]
    report |= {"weights": digest(), "first_loss": first_loss}
    if group.is_main:
        time.sleep(20)  # as in an export; left to itself, MindSpore waits 15 s
    group.barrier()
    (out / f"{group.rank}.json").write_text(json.dumps(report))


if launch.is_scheduler():
    launch.run_scheduler(Config(device="cpu"))
else:
    sys.exit(watchdog.run_as_rank(train, int(os.environ["MS_NODE_ID"])))
