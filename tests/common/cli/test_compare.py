"""The compare command."""

import re
from pathlib import Path

import pytest

from common import checkpoints
from common.cli import compare
from common.errors import UsageError
from common.files import write_json, write_text


def write_run(name, settings, top1=None, app="toy", files="a"):
    header = f"# Every setting of this {app} train run. Valid as --recipe.\n"
    write_text(Path(name, "config.yaml"), f"{header}out: {name}\n{settings}")
    history = [{"epoch": 0, "train.loss": 1.0, "val.top1": 0.5, "val.mean_ap": 0.4}]
    checkpoints.save(Path(name, "c/0"), lambda _: None, {"app": app, "history": history})
    if top1:
        summary = {"app": app, "recipe": "r", "data": "d", "status": "complete", "verdict": None}
        summary |= {"metrics": {"top1": top1}, "examples": 9, "seconds": 2.5, "val_sha256": files}
        write_json(Path(name, "summary.json"), summary)


@pytest.fixture
def shown(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_run("<a>", "lr: 0.1\nepochs: 3\nshape: [3, 8]", 0.75)

    def run(*words):
        compare.run(["compare", *words])
        return [re.split("  +", line) for line in capsys.readouterr().out.splitlines()]

    return run


def test_scores_and_only_the_settings_that_differ(shown):
    write_run("b", "lr: 0.2\nepochs: 3\nshape: [3, 9]", 0.5)
    lines = shown("<a>", "b", "--out", "there")
    for row in (["top1", "0.7500", "0.5000"], ["lr", "0.1", "0.2"], ["shape", "3,8", "3,9"]):
        assert row in lines
    assert not [line for line in lines if line[0].startswith(("epochs", "out", "Warning"))]
    page = Path("there/comparison.html").read_text()
    assert 'alt="val.mean_ap"' in page
    assert 'alt="val.top1"' in page and "&lt;a&gt;" in page and "<a>" not in page


def test_a_page_that_compare_did_not_write_is_kept(shown, tmp_path):
    write_run("b", "lr: 0.2")
    (page := tmp_path / "comparison.html").write_text("<html>mine</html>")
    with pytest.raises(UsageError, match="not written by this command"):
        shown("<a>", "b")
    assert page.read_text() == "<html>mine</html>"


def test_another_app_other_files_and_an_unfinished_run(shown):
    write_run("b", "epochs: 4\nzero: true", 0.5, app="other", files="b")
    write_run("c", "epochs: 3")
    lines = shown("<a>", "b", "c")
    assert ["status", "complete", "complete", "unfinished"] in lines
    assert ["epochs", "3", "4", "3"] in lines and "zero" not in [line[0] for line in lines]
    assert ["Warning: the runs were not scored on the same files and labels."] in lines


@pytest.mark.parametrize(("words", "cause"), [((), "two or more"), (("<a>/c",), "c is not a run")])
def test_what_is_not_two_runs_is_refused(shown, words, cause):
    with pytest.raises(UsageError, match=cause):
        shown("<a>", *words)
    assert not Path("comparison.html").exists()
