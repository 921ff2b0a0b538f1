"""Recipe validation."""

import pytest

from snap_agent import ConfigError
from snap_exporter.recipe import load_recipe


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("encoders: [{backbone: a, layer: [1]}]", r"layer in encoders\[0\]. Did you mean layers"),
        ("encoders: [{backbone: a, layers: [-1]}]", r"encoders\[0\].layers\[0\] is -1"),
        ("block_s: 1", "missing required field `encoders`"),
    ],
)
def test_bad_recipe_names_the_key_and_the_fix(tmp_path, text, expected_message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ConfigError, match=expected_message):
        load_recipe(tmp_path / "recipe.yaml")
