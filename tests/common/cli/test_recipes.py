import pytest

from tests.limits import refusal

NESTED = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NESTED + "epochs: *a12", "aliases"),
        ("epochs: &a [*a]", "aliases"),
        ("epochs: " + "[" * 50_000, "nested deeper"),
        ("# padding\n" * 20_000, "over the limit"),
        ("# nothing yet\n", "is empty"),
        ("", "is empty"),
    ],
    ids=["aliases", "recursive", "deep", "large", "comment", "empty"],
)
def test_a_recipe_that_is_empty_or_past_a_limit_is_refused(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    assert message in refusal("common.cli.recipes", "read_yaml", tmp_path / "r.yaml")
