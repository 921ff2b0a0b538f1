"""Early exits after adaptation."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from snap_exporter.adaptation.channels import EmbeddedChannel
from snap_exporter.adaptation.exits import CLONE_MARGIN, adapt_exits
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.early_exits import fit_exit
from snap_exporter.graph.head import Head, normalize_rows


@pytest.mark.parametrize("is_synthetic", [False, True])
def test_exits_take_no_adapted_clone_and_substitutes_score_as_predicted(is_synthetic):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(3000, 8))
    *taps, pooled = (
        (20 + hidden @ rng.normal(size=(8, 64)) + rng.normal(size=(3000, 64))).astype(np.float32)
        for _ in range(3)
    )
    z, subspace = normalize_rows(pooled), np.eye(64, 1, dtype=np.float32)
    old_head, new_head = (
        Head(subspace, weights, -Head(subspace, weights, 0).compute_logits(z).mean())
        for weights in np.outer([1, -1], rng.normal(0, 30, 64)).astype(np.float32)
    )
    fitted = FittedModel(None, old_head, None, SimpleNamespace(alerting_logit=0.5))
    old_exits = tuple(fit_exit(tap, pooled, np.arange(3000) % 5, fitted) for tap in taps)
    channel = EmbeddedChannel(
        Clip(Path(), is_synthetic, {}), pooled[:50], False, np.hstack(taps)[:50]
    )
    adapted = adapt_exits(replace(fitted, head=new_head, exits=old_exits), [channel])
    is_positive = new_head.compute_logits(z[:50]) > 0
    for tap, old_exit, new_exit in zip(taps, old_exits, adapted.exits, strict=True):
        lowest = (normalize_rows(tap[:50]) @ new_exit.weights + new_exit.bias)[is_positive].min()
        assert lowest < old_exit.bar
        assert old_exit.upper_threshold < new_exit.upper_threshold == np.inf
        expected_bar = lowest - CLONE_MARGIN if is_synthetic else old_exit.bar
        assert new_exit.bar == pytest.approx(expected_bar, abs=1e-3)
        substitutes = normalize_rows(new_exit.typical + np.outer([0, -1], new_exit.slope))
        expected = [new_exit.bar, new_exit.bar - 1]
        np.testing.assert_allclose(new_head.compute_logits(substitutes), expected, atol=0.3)
