"""The files of a run, and its verdict."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from tests.contract.driver import EPOCHS, checkpoints, log_records, other_warnings, summary
from tests.devices import DEVICE


def test_the_summary_is_complete_and_has_no_absolute_path(driver, unbroken):
    result = summary(unbroken)
    assert (result["app"], result["recipe"]) == (driver.app.name, "tiny")
    assert (result["status"], result["verdict"]) == ("complete", "reproduced")
    assert result["departures"] == []
    assert result["examples"] == driver.app.kind.sizes["val"]
    assert result["throughput"] > 0 and result["seconds"] > 0
    assert re.fullmatch("[0-9a-f]{64}", result["weights_sha256"])
    assert result["versions"]["python"] and other_warnings(unbroken) == []
    assert (result["hardware"]["device"] == "cpu") == (DEVICE == "cpu")
    assert "--recipe" in result["command"]
    assert str(driver.home.parent) not in json.dumps(result)


def test_a_score_under_the_stated_figure_is_below(driver, unbroken):
    first = summary(driver.home / "first")
    assert 0.04 < first["metrics"][driver.app.kind.score] < 1
    assert (first["verdict"], first["departures"]) == ("below", [])
    driver.assert_same_weights(driver.home / "first", unbroken)


def test_the_log_is_in_dllogger_format(unbroken):
    records = log_records(unbroken)
    assert records[0]["step"] == "PARAMETER" and records[-1]["step"] == []
    for record in records:
        assert list(record) == ["timestamp", "datetime", "elapsedtime", "type", "step", "data"]
    scored = {r["step"][0] for r in records if len(r["step"]) == 1 and "val.loss" in r["data"]}
    assert len(scored) == EPOCHS


def test_the_report_is_one_offline_page(unbroken):
    page = (unbroken / "report.html").read_text()
    assert "reproduced" in page and "&lt;none&gt;" in page
    assert {source[:5] for source in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:"}
    assert "image/svg" in page and "image/jpeg" in page
    assert list(unbroken.rglob("events.out.tfevents.*"))


def test_a_classifier_gives_its_interval_and_each_pictures_confidence(driver, unbroken):
    if driver.app.kind.score != "top1":
        pytest.skip("for classifiers")
    page = (unbroken / "report.html").read_text()
    assert summary(unbroken)["warnings"][-1].startswith("28 validation images say little")
    assert "28 validation images say little" in page and "Confusion matrix" in page
    mistakes = re.findall(r'(\d+)%<br><span class="wrong">taken for \w+ (\d+)%', page)
    assert len(mistakes) == page.count('class="wrong"') > 0
    assert all(int(own) <= int(other) <= 101 - int(own) for own, other in mistakes)


@pytest.mark.protocol
def test_runs_are_compared(driver, unbroken, tmp_path):
    text = driver.start("compare", "first", unbroken, "--out", tmp_path).finish().out
    assert re.search(r"^verdict +below +reproduced$", text, re.MULTILINE)
    assert "image/svg" in (tmp_path / "comparison.html").read_text()


def test_the_last_two_checkpoints_are_kept_and_at_most_the_best_besides(unbroken):
    kept = checkpoints(unbroken)
    assert [int(folder.name) for folder in kept[-2:]] == [EPOCHS - 2, EPOCHS - 1]
    assert len(kept) <= 3
    manifest = json.loads((kept[-1] / "manifest.json").read_text())
    assert {"format_version", "files", "classes", "preprocessing"} <= manifest.keys()


@pytest.mark.slow
@pytest.mark.protocol
def test_a_changed_training_is_not_comparable_even_when_its_config_is_the_recipe(driver, tmp_path):
    printed = driver.train(tmp_path / "short", "--epochs", 1, "--seed", 5).finish().out
    assert printed.index(f"epochs is 1, not {EPOCHS}") < re.search("[._ ]loss", printed).start()
    recipe = tmp_path / "short" / "config.yaml"
    driver.start("train", "--recipe", recipe, "--out", tmp_path / "again").finish()
    first, again = summary(tmp_path / "short"), summary(tmp_path / "again")
    driver.assert_same_weights(tmp_path / "short", tmp_path / "again")
    for result in (first, again):
        assert result["verdict"] == "not comparable"
        assert result["departures"] == [f"epochs is 1, not {EPOCHS}"]


@pytest.mark.slow
@pytest.mark.protocol
def test_seeds_resume_and_their_verdict_is_lost_on_swapped_data(driver, unbroken, tmp_path):
    data, out = shutil.copytree(driver.data, tmp_path / "data"), tmp_path / "seeds"
    first = yaml.safe_load((unbroken / "config.yaml").read_text())["seed"]
    shutil.copytree(unbroken, out / f"seed-{first}", symlinks=True)
    assert "already finished" in driver.train(out, "--seeds", 2).finish().out
    pooled, runs = summary(out), [summary(out / f"seed-{first + n}") for n in (0, 1)]
    scores, name = [run["metrics"][driver.app.kind.score] for run in runs], driver.app.kind.score
    assert runs[0]["weights_sha256"] != runs[1]["weights_sha256"]
    assert pooled["metrics"][name] == pytest.approx(np.mean(scores))
    assert pooled["spread"][name] == pytest.approx(np.std(scores, ddof=1))
    assert pooled["verdict"] == ("reproduced" if np.mean(scores) >= scores[0] - 0.04 else "below")
    driver.train(out).refused("--seeds")
    driver.train(unbroken, "--seeds", 2).refused("one seed")

    examples = (driver.app.kind.first_example(data, split) for split in ("train", "val"))
    for one, other in zip(*examples, strict=True):
        contents = one.read_bytes(), other.read_bytes()
        other.write_bytes(contents[0])
        one.write_bytes(contents[1])
    driver.train(tmp_path / "swapped", "--data", data).finish()
    assert summary(tmp_path / "swapped")["verdict"] == "not comparable"
    assert "other validation files" in summary(tmp_path / "swapped")["departures"][-1]
