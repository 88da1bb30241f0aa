"""make benchmark reads the apps' console lines, so it must go on finding them."""

import sys
from contextlib import closing

import pytest

from common.images.generated import write_sample
from tests.contract.conftest import UNDER_TEST
from tools.benchmark import commands, programs

SMALL = "--model resnet8 --image-size 32"


@pytest.mark.release
@pytest.mark.parametrize("app", UNDER_TEST, ids=lambda app: app.name)
def test_each_step_of_a_timed_command_prints_a_line(app, tmp_path, monkeypatch):
    monkeypatch.setattr(commands, "find_python", lambda _: sys.executable)
    if app.name == commands.VNET:
        from tensorflow_vnet.dataloading import sample

        sample.write(tmp_path, cases=10, tests=0, largest=(14, 16, 12))
        flags = "--log-every 1 --epochs 1 --batch-size 3 --base-width 2"
        command = commands.build_training(app.name, tmp_path, flags)
        steps = 3
    elif app.name in (commands.FIXRES, commands.PADDLE, commands.EPL):
        write_sample(tmp_path, train=4, val=1)
        classes = len(list((tmp_path / "train").iterdir()))
        command = commands.build_resnet50(app.name, tmp_path, f"{SMALL} --epochs 1", batch_size=4)
        steps = classes
    else:
        pytest.skip("it has no peer")
    with closing(programs.Program(command)) as program:
        assert len(program.run_to_end()) == steps
