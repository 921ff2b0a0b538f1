"""The source head's losses, compared with analytic values and other libraries."""

import geoopt
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.polynomial import Chebyshev

from snap_exporter.fitting.source_head import losses

pytestmark = pytest.mark.slow  # imports torch

# The source has cosine 0.6 with its own class, 0.8 with the other, and -0.8 with its speaker.
SOURCE, SPEAKER = torch.tensor([[0.6, 0.8]]).double(), torch.tensor([[0.0, -1.0]]).double()
CLASSES, IS_TARGET = torch.eye(2).double(), torch.tensor([[True, False]])


def test_aam_matches_analytic_values():
    # 30 (0.6 cos 0.3 - 0.8 sin 0.3) and 30 x 0.8
    [logits] = losses.compute_aam_logits(SOURCE, SPEAKER, CLASSES, IS_TARGET).tolist()
    assert logits == pytest.approx([10.1036, 24], abs=1e-3)


def test_cheby_sd_matches_analytic_values():
    # At 0.6, T2 to T10 are -0.28, -0.8432, 0.752192, 0.421972 and -0.988497. So the root is
    # 2 / pi - 4 / pi (T2 / 3 + T4 / 15 + T6 / 35 + T8 / 63 + T10 / 99) = 0.803850.
    # The logits are 30 (0.6 cos 0.3 - 0.803850 sin 0.3) and 30 (0.8 + 0.8 - 0.1).
    [logits] = losses.compute_cheby_sd_logits(SOURCE, SPEAKER, CLASSES, IS_TARGET).tolist()
    assert logits == pytest.approx([10.0694, 45], abs=1e-3)


def test_riemann_sd_matches_analytic_values():
    # Unit vectors land 2 from the origin, so by the hyperbolic law of cosines, with r = 2 sqrt 6,
    # cosh(d sqrt 6) = 1 + sinh(r)^2 (1 - cosine), where sinh(r)^2 = 4498.8.
    # Cosines of 0.6 and 0.8 give d = 3.34315 and 3.06040; -0.8 is beyond the speaker margin.
    [logits] = losses.compute_riemann_sd_logits(SOURCE, SPEAKER, CLASSES, IS_TARGET).tolist()
    assert logits == pytest.approx([-30 * (3.34315 + 0.3), -30 * 3.06040], abs=2e-3)
    [logits] = losses.compute_riemann_sd_logits(SOURCE, -SPEAKER, CLASSES, IS_TARGET).tolist()
    assert logits[1] == pytest.approx(30 * (3.675 - 3.06040 - 3.06040), abs=2e-3)


def test_chebyshev_series_matches_numpy_and_has_bounded_gradient():
    x = torch.linspace(-1, 1, 21, dtype=torch.double, requires_grad=True)
    actual = losses.apply_chebyshev_margin(x)
    actual.sum().backward()
    series = Chebyshev.interpolate(lambda x: np.cos(np.arccos(x) + 0.3), 2000).truncate(11)
    np.testing.assert_allclose(actual.detach(), series(x.detach().numpy()), atol=1e-5)
    np.testing.assert_allclose(x.grad, series.deriv()(x.detach().numpy()), atol=1e-3)
    assert x.grad.abs().max() < 4


@pytest.mark.parametrize("name", losses.LOSSES)
def test_gradient_is_finite_at_cosine_extremes(name):
    source = torch.tensor([[1.0, 0], [-1, 0]], requires_grad=True)
    logits = losses.LOSSES[name](source, source.detach(), torch.eye(2), IS_TARGET.expand(2, 2))
    logits.sum().backward()
    assert source.grad.isfinite().all()


@given(st.integers(0, 2**32))
def test_hyperbolic_geometry_agrees_with_geoopt(seed):
    ball = geoopt.PoincareBall(c=torch.tensor(losses.CURVATURE).double())
    tangents = torch.tensor(np.random.default_rng(seed).normal(0, 0.25, (2, 5, 16)))
    points = losses.map_to_poincare_ball(tangents)
    np.testing.assert_allclose(points, ball.expmap0(tangents), atol=1e-6)
    np.testing.assert_allclose(
        losses.compute_poincare_distance(*points), ball.dist(*points), rtol=1e-4
    )
