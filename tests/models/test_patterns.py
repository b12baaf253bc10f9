import pytest

from substrate.models.lora import ModulePatterns

MODULE = "model.layers.12.self_attn.q_proj"


@pytest.mark.parametrize(
    ("pattern", "fits"),
    [
        ("q_proj", True),
        ("proj", False),
        ("^model.layers.12.self_attn.q_proj", True),
        (r"layers\.(?:1[0-9]|2[0-9])\.self_attn\.(q|k|v|o)_proj", True),
        (r".*layers\.\d+\..*_attn.*", True),
        (r"(?!model\.layers\.12\.)model.*", False),
        (r"[*+{(|]|q_proj(\.0)?", True),
    ],
)
def test_a_pattern_is_for_the_end_of_a_name(pattern, fits):
    assert ModulePatterns({pattern: 4}, 8).value_for(MODULE) == (4 if fits else 8)


def test_every_module_of_a_large_model_may_have_its_own_and_the_first_counts():
    own = {f"model.layers.{layer}.mlp.{part}": layer for layer in range(126) for part in "abcdefg"}
    patterns = ModulePatterns(own | {".*": -1}, 8)
    assert {module: patterns.value_for(module) for module in own} == own


@pytest.mark.parametrize("pattern", ["(.*)*!", "(.|.){30}!", "(.|.)" * 30 + "!", ".?" * 40, ".*" * 20, "(?x:(.*) *!)"])
def test_one_that_could_take_for_ever_is_refused(pattern):
    with pytest.raises(ValueError, match="too long to match"):
        ModulePatterns({pattern: 4}, 8)


@pytest.mark.parametrize("pattern", ["(", "q{99999999999999999999}", r"\9", "(" * 250 + ")" * 249, "q" * 501])
def test_a_malformed_one_is_refused(pattern):
    with pytest.raises(ValueError, match=r"is malformed|limit of 500"):
        ModulePatterns({pattern: 4}, 8)
