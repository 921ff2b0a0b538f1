"""Source verification trials: pairs of synthetic clips, and metrics on their signatures."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snap_agent.model.contract import JudgementRates
from snap_agent.units import Float32Array
from snap_exporter import metrics
from snap_exporter.data.datasets import Clip
from snap_exporter.graph.head import normalize_rows
from snap_exporter.metrics import BoolArray, ScoreArray

IndexArray = NDArray[np.intp]
PairFilter = Callable[[IndexArray, IndexArray], BoolArray]

MAX_PAIRS = 300  # per label and source, so that no source dominates
MAX_CLIPS = 2000  # per source; the pair count is quadratic
MIN_PAIRS = 20  # per label; rates from fewer pairs are not reported


@dataclass(frozen=True)
class Trials:
    a: IndexArray
    b: IndexArray
    is_same: BoolArray

    def __bool__(self) -> bool:
        return len(self.a) >= 2 * MIN_PAIRS

    def compute_similarities(self, signatures: Float32Array) -> ScoreArray:
        unit = normalize_rows(signatures)
        return np.array([unit[a] @ unit[b] for a, b in zip(self.a, self.b, strict=True)])


class PairSampler:
    """Samples pairs within a source, so that recording conditions do not predict the label."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self.generator, self._speaker, self._source = (
            np.array([clip.get_tag(column) for clip in clips])
            for column in ("generator", "speaker", "source")
        )
        self._path = np.unique([str(clip.path) for clip in clips], return_inverse=True)[1]
        self._is_usable = np.array([clip.is_synthetic for clip in clips]) & (self.generator != "")

    def has_same_speaker(self, a: IndexArray, b: IndexArray) -> BoolArray:
        return np.asarray((self._speaker[a] == self._speaker[b]) & (self._speaker[a] != ""))

    def has_different_speakers(self, a: IndexArray, b: IndexArray) -> BoolArray:
        first, second = self._speaker[a], self._speaker[b]
        return np.asarray((first != second) & (first != "") & (second != ""))

    def sample_trials(
        self, mask: BoolArray | bool = True, pair_filter: PairFilter | None = None
    ) -> Trials:
        """Return equally many same- and different-generator pairs from each source.

        `mask` selects clips and `pair_filter` selects pairs.
        """
        rng, sampled = np.random.default_rng(0), [np.empty((2, 0), np.intp)]
        for source in np.unique(self._source):
            members = np.flatnonzero(self._is_usable & mask & (self._source == source))
            members = rng.permutation(members)[:MAX_CLIPS]
            pairs = members[np.array(np.triu_indices(len(members), 1))]
            pairs = pairs[:, self._path[pairs[0]] != self._path[pairs[1]]]
            pairs = pairs[:, pair_filter(*pairs)] if pair_filter else pairs
            is_same = self.generator[pairs[0]] == self.generator[pairs[1]]
            count = min(is_same.sum(), (~is_same).sum(), MAX_PAIRS)
            for has_label in is_same, ~is_same:
                sampled.append(pairs[:, rng.permutation(np.flatnonzero(has_label))[:count]])
        a, b = np.hstack(sampled)
        return Trials(a, b, self.generator[a] == self.generator[b])


def build_protocols(clips: Sequence[Clip], seen_generators: Collection[str]) -> dict[str, Trials]:
    """Return the paper's four protocols, plus different-speaker and all-pairs protocols."""
    sampler = PairSampler(clips)
    is_seen = np.isin(sampler.generator, list(seen_generators))
    return {
        "seen generators, same speaker": sampler.sample_trials(is_seen, sampler.has_same_speaker),
        "seen generators, different speakers": sampler.sample_trials(
            is_seen, sampler.has_different_speakers
        ),
        "unseen generators, same speaker": sampler.sample_trials(
            ~is_seen, sampler.has_same_speaker
        ),
        "unseen generators, different speakers": sampler.sample_trials(
            ~is_seen, sampler.has_different_speakers
        ),
        "different speakers": sampler.sample_trials(pair_filter=sampler.has_different_speakers),
        "all pairs": sampler.sample_trials(),
    }


def compute_judgement_rates(
    trials: Trials, signatures: Float32Array, different_below: float, same_above: float
) -> JudgementRates:
    similarities = trials.compute_similarities(signatures)
    predicts_same, predicts_different = similarities > same_above, similarities < different_below

    def estimate_error_rate(is_wrong: BoolArray) -> float:
        # Laplace smoothing, so that a small sample does not give a rate of zero.
        return round(float(is_wrong.sum() + 1) / (len(is_wrong) + 2), 3)

    return JudgementRates(
        wrong_when_same=estimate_error_rate(~trials.is_same[predicts_same]),
        wrong_when_different=estimate_error_rate(trials.is_same[predicts_different]),
        unsure=round(float(np.mean(~predicts_same & ~predicts_different)), 3),
    )


def measure_trials(trials: Trials, signatures: Float32Array) -> dict[str, Any]:
    """Return the trial count and, given enough trials, EER and AUC with 95 % intervals.

    The bootstrap resamples clips, because pairs that share a clip are not independent.
    """
    results: dict[str, Any] = {"trials": len(trials.a)}
    if not trials:
        return results
    scores, rng = trials.compute_similarities(signatures), np.random.default_rng(0)
    resampled_metrics: list[list[float]] = []
    while len(resampled_metrics) < metrics.BOOTSTRAP_RUNS:
        clip_counts = rng.poisson(1, len(signatures))
        indices = np.repeat(np.arange(len(scores)), clip_counts[trials.a] * clip_counts[trials.b])
        if len(np.unique(labels := trials.is_same[indices])) == 2:
            resampled_metrics.append(
                [
                    metrics.compute_eer(scores[indices], labels),
                    metrics.compute_auc(scores[indices], labels),
                ]
            )
    eer_interval, auc_interval = np.quantile(resampled_metrics, [0.025, 0.975], axis=0).T.tolist()
    return results | {
        "eer": metrics.compute_eer(scores, trials.is_same),
        "eer_interval": eer_interval,
        "auc": metrics.compute_auc(scores, trials.is_same),
        "auc_interval": auc_interval,
    }
