"""The three losses of speaker-disentangled source verification, as logits for a cross-entropy.

Each takes unit rows: `source` and `speaker` are [clips, width], and `classes` is [classes, width].
`is_target` is [clips, classes].
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

# The paper's settings.
SCALE, MARGIN, DEGREE, CURVATURE, DISENTANGLING = 30.0, 0.3, 10, 6.0, 1.0
# The paper specifies neither value. Both penalties start at a cosine of about 0.1.
COSINE_TOLERANCE, DISTANCE_TOLERANCE = 0.1, 3.675

Loss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def compute_aam_logits(
    source: Tensor, speaker: Tensor, classes: Tensor, is_target: Tensor
) -> Tensor:
    cosine = source @ classes.T
    # The arc cosine's slope is infinite at 1 and -1.
    with_margin = torch.cos(torch.acos(cosine.clamp(-1 + 1e-6, 1 - 1e-6)) + MARGIN)
    return SCALE * torch.where(is_target, with_margin, cosine)


def compute_cheby_sd_logits(
    source: Tensor, speaker: Tensor, classes: Tensor, is_target: Tensor
) -> Tensor:
    cosine = source @ classes.T
    leak = torch.relu((source * speaker).sum(dim=1, keepdim=True).abs() - COSINE_TOLERANCE)
    return SCALE * torch.where(
        is_target, apply_chebyshev_margin(cosine), cosine + DISENTANGLING * leak
    )


def compute_riemann_sd_logits(
    source: Tensor, speaker: Tensor, classes: Tensor, is_target: Tensor
) -> Tensor:
    source, speaker, classes = map(map_to_poincare_ball, (source, speaker, classes))
    distance = compute_poincare_distance(source[:, None], classes)
    leak = torch.relu(DISTANCE_TOLERANCE - compute_poincare_distance(source, speaker))[:, None]
    return SCALE * torch.where(is_target, -distance - MARGIN, DISENTANGLING * leak - distance)


LOSSES: dict[str, Loss] = {
    "AAM-Softmax": compute_aam_logits,
    "ChebySD-AAM": compute_cheby_sd_logits,
    "RiemannSD-AAM": compute_riemann_sd_logits,
}


def apply_chebyshev_margin(x: Tensor) -> Tensor:
    """cos(arccos x + m), which is x cos m - sqrt(1 - x²) sin m, with the root as a series."""
    root: Tensor | float = 2 / math.pi
    previous, current = torch.ones_like(x), x
    for degree in range(2, DEGREE + 1):
        previous, current = current, 2 * x * current - previous
        if degree % 2 == 0:
            root = root - 4 / math.pi / (degree**2 - 1) * current
    return x * math.cos(MARGIN) - root * math.sin(MARGIN)


def map_to_poincare_ball(x: Tensor) -> Tensor:
    """The exponential map at the origin of the Poincaré ball."""
    scaled_norm: Tensor = math.sqrt(CURVATURE) * torch.linalg.vector_norm(
        x, dim=-1, keepdim=True
    ).clamp(1e-12)
    return x * (torch.tanh(scaled_norm) / scaled_norm)


def compute_poincare_distance(a: Tensor, b: Tensor) -> Tensor:
    factor_a, factor_b = (1 - CURVATURE * point.square().sum(dim=-1) for point in (a, b))
    scaled_distance = torch.linalg.vector_norm(a - b, dim=-1) * torch.sqrt(
        CURVATURE / (factor_a * factor_b)
    )
    # The usual arccosh form has an infinite gradient at a == b.
    return 2 / math.sqrt(CURVATURE) * torch.asinh(scaled_distance)
