"""The choice of clips for each training view."""

import numpy as np
import pytest
from msgspec.structs import replace

from snap_exporter.data.datasets import Clip
from snap_exporter.data.view_sampling import assign_views
from snap_exporter.recipe import Encoder, Recipe

RECIPE = Recipe(
    encoders=(Encoder("backbone", layers=(1,)),),
    views=("clean", "telephone", "noisy", "mobile"),
    view_fractions={"telephone": 0.25, "noisy": 0.5, "mobile": 0.25},
)


@pytest.fixture
def distinct_clips(tmp_path):
    for index in range(1000):
        (tmp_path / str(index)).write_text(str(index))
    return [Clip(tmp_path / str(index), False) for index in range(1000)]


def test_views_get_their_fraction_of_clips(distinct_clips):
    masks = assign_views(distinct_clips, RECIPE)
    assert masks[0].all()
    np.testing.assert_allclose(masks[1:].mean(axis=1), [0.25, 0.5, 0.25], atol=0.04)
    assert masks.sum(axis=0).max() < len(RECIPE.views)


def test_assignment_survives_more_clips_and_larger_fractions(distinct_clips):
    masks = assign_views(distinct_clips[:500], RECIPE)
    np.testing.assert_array_equal(assign_views(distinct_clips[::-1], RECIPE)[:, :499:-1], masks)
    raised = replace(RECIPE, view_fractions={"telephone": 0.4, "noisy": 0.9})
    assert assign_views(distinct_clips[:500], raised)[masks].all()


@pytest.mark.parametrize("view", ["clean", "wideband"])
def test_fraction_of_the_clean_view_or_an_unused_one_is_rejected(view):
    with pytest.raises(ValueError, match=f"view_fractions has {view}"):
        Recipe(encoders=RECIPE.encoders, views=RECIPE.views, view_fractions={view: 0.5})
