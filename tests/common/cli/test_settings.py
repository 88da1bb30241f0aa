from dataclasses import dataclass, field
from itertools import combinations, permutations
from pathlib import Path

import pytest

from common import settings
from common.cli import recipes
from common.cli.flags import parse_flags
from common.errors import UsageError
from common.files import hide_absolute_paths
from common.run import verdict
from common.settings import setting


@dataclass(frozen=True)
class Schema:
    lr: float = setting(0.1, "", "a", trains=True, low=0)
    seed: int = setting(1, "", "a", trains=True)
    batch_size: int = setting(8, "", "a", trains=True, low=1)
    shape: tuple[int, int] = setting((1, 2), "", "a", trains=True)
    amp: bool = setting(False, "", "a")
    data: Path | None = setting(None, "", "a", aliases=("image_root",))
    layout: str = setting("NCHW", "", "b", choices=("NCHW", "NHWC"))
    origins: dict = field(default_factory=dict)


def recipe(tmp_path, text, encoding="utf-8"):
    (tmp_path / "r.yaml").write_bytes(text.encode(encoding))
    return recipes.read_recipe(Schema, tmp_path / "r.yaml")


def flags(line, groups="ab"):
    return parse_flags(Schema, line.split(), "", "", groups)[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(tmp_path, encoding):
    text = "lr: 1e-4\r\n\r\nBatch-Size:\t010\r\nshape: [3, 4]\r\namp:\xa0Yes\r\nlayout: nhwc\r\n"
    expected = {"lr": 0.0001, "batch_size": 10, "shape": (3, 4), "amp": True, "layout": "NHWC"}
    assert recipe(tmp_path, text, encoding) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("bach_size: 3", "Did you mean batch_size"),
        ("lr: 1\nlr: 2", "twice"),
        ("data: a\nimage_root: b", "twice"),
        ("lr: nan", "finite"),
        ("lr: 0,5", "a number"),
        ("lr:", "one value"),
        ("batch_size: 1.5", "whole number"),
        ("shape: 1,2,3", "2 values"),
        ("layout: NC", "one of NCHW, NHWC"),
        ("- a list", "lines such as"),
        ("lr: [", "not valid YAML"),
    ],
)
def test_a_wrong_recipe_names_the_cause(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        recipe(tmp_path, text)


def test_flags_take_both_spellings_and_aliases():
    expected = {"batch_size": 4, "data": Path.cwd() / "a_b", "amp": True}
    assert flags("--batch_size=4 --image-root a_b --amp") == expected
    assert flags("--amp false") == {"amp": False}


def test_two_spellings_must_agree_unless_a_script_gave_the_first():
    assert flags("--data a --data b --image-root b") == {"data": Path.cwd() / "b"}
    assert flags("--image-root a --overridden-by --data b") == {"data": Path.cwd() / "b"}
    with pytest.raises(UsageError, match="--image-root a and --data b are one setting"):
        flags("--image-root a --data b")


def test_the_stronger_origin_wins_in_whichever_order_they_come():
    order = ["flags", "recipe", "checkpoint", "weights", "plan", "parent", "fallback"]
    for (seed, stronger), (other, weaker) in combinations(enumerate(order, start=2), 2):
        for offers in permutations([{stronger: {"seed": seed}}, {weaker: {"seed": other}}]):
            config = settings.resolve(settings.resolve(Schema(), **offers[0]), **offers[1])
            assert (config.seed, config.origins) == (seed, {"seed": stronger})


def test_what_the_user_did_not_give_is_listed_with_its_origin():
    config = settings.resolve(Schema(), flags={"lr": 1}, plan={"lr": 2, "shape": [3, 4]})
    assert "--" not in settings.describe(config, unused=vars(config))
    assert settings.describe(config).splitlines()[1:] == [
        "  planned from the data: --shape 3,4",
        "  defaults: --seed 1 --batch-size 8",
    ]


def test_a_switch_does_not_swallow_the_file_after_it():
    parsed = parse_flags(Schema, ["--amp", "cat.jpg"], "", "", "a")
    assert parsed == ({"amp": True}, ["cat.jpg"])


def test_a_flag_of_another_command_is_refused():
    with pytest.raises(UsageError, match="--layout has no effect"):
        flags("--layout NHWC", groups="a")


BLOCK = {"metrics": {"top1": "0.71"}, "tolerance": "0.03", "source": "x", "examples": {"val": "9"}}


@pytest.mark.parametrize(
    ("config", "examples", "top1", "result"),
    [
        (Schema(seed=7, amp=True), 9, 0.68, ("reproduced", [])),
        (Schema(), 9, 0.6799, ("below", [])),
        (Schema(), 8, 0.9, ("not comparable", ["8 val examples, not 9"])),
        (Schema(lr=0.2), 9, 0.9, ("not comparable", ["lr is 0.2, not 0.1"])),
    ],
)
def test_verdicts(config, examples, top1, result):
    expected = verdict.read_expected(BLOCK, Schema(), Path("r.yaml"))
    training = settings.to_dict(config, only_training=True)
    assert verdict.judge(expected, training, {"val": examples}, {"top1": top1}) == result


def test_a_baseline_is_met_and_never_reproduced():
    expected = verdict.read_expected(BLOCK | {"kind": "Baseline"}, Schema(), Path("r.yaml"))
    found = [verdict.judge(expected, {}, {"val": 9}, {"top1": top1})[0] for top1 in (0.9, 0.1)]
    assert found == ["met", "below"]


@pytest.mark.parametrize(
    "change",
    [
        {"metrics": {"top1": "76.9"}},
        {"metrics": 3},
        {"sauce": ""},
        {"kind": "own"},
        {"data": {"test": "1"}},
    ],
)
def test_a_wrong_figure_is_refused(change):
    with pytest.raises(UsageError, match="expected"):
        verdict.read_expected(BLOCK | change, Schema(), Path("r.yaml"))


@pytest.mark.parametrize(
    ("text", "scrubbed"),
    [
        ("cannot read /home/me/my data/a.jpg: bad", "cannot read .../a.jpg: bad"),
        ("checkpoint is /a/b, not /c/d", "checkpoint is .../b, not .../d"),
        ("--data=/a/b --out runs/x ../y", "--data=.../b --out runs/x ../y"),
    ],
)
def test_absolute_paths_are_scrubbed(text, scrubbed):
    assert hide_absolute_paths(text) == scrubbed
