"""Contrastive training: two excerpts of one voice must be closer than those of any two voices."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import eigh
from torch import Tensor
from torch.nn import functional
from tqdm import trange

from snap_agent.errors import ConfigError
from snap_agent.model.contract import SpeakerSettings
from snap_exporter.data.clip_audio import read_speech_blocks
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.speakers.excerpts import (
    MIN_FRAMES,
    SLICE_FRAMES,
    SLICE_HOP_FRAMES,
    ExcerptSampler,
    Spectrogram,
    compute_log_spectrogram,
)
from snap_exporter.fitting.speakers.network import EMBEDDING_WIDTH, TrainableSpeakerNetwork
from snap_exporter.graph.speakers import SLICE_SAMPLES, SpeakerNetwork
from snap_exporter.parallel import map_clips

LEARNING_RATE, WEIGHT_DECAY = 0.004, 0.05
# By the number of slices in the anchor, since a longer one is more certain.
INVERSE_TEMPERATURES = {1: 11.0, 2: 13.0, 4: 16.0}
MIN_VARIANCE = 1e-3


def fit_speaker_network(
    clips: Sequence[Clip], step_count: int
) -> tuple[SpeakerNetwork, SpeakerSettings]:
    """Train on `clips` of either class, each of which must hold one voice.

    Raises ConfigError if too few clips have enough speech.
    """
    spectrograms = list(
        map_clips(read_spectrogram, clips, "reading speech for the speaker network")
    )
    indices = [index for index, frames in enumerate(spectrograms) if len(frames) >= MIN_FRAMES]
    if len(indices) <= EMBEDDING_WIDTH:
        raise ConfigError(
            f"{len(indices)} clip(s) have 2 s of speech, but training the speaker network needs "
            f"more than {EMBEDDING_WIDTH}. Add clips, or set speaker_steps to 0."
        )
    spectrograms = [spectrograms[index] for index in indices]
    network = train_network([clips[index] for index in indices], spectrograms, step_count)
    return fit_plda(network, spectrograms)


def read_spectrogram(clip: Clip) -> Spectrogram:
    """Return the spectrogram of the clip's gated speech."""
    blocks = read_speech_blocks(clip.path, SLICE_SAMPLES)
    return compute_log_spectrogram(np.array(blocks, np.float32).ravel())


def train_network(
    clips: Sequence[Clip], spectrograms: Sequence[Spectrogram], step_count: int
) -> TrainableSpeakerNetwork:
    torch.manual_seed(0)
    network, sampler = TrainableSpeakerNetwork(), ExcerptSampler(clips, spectrograms)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, LEARNING_RATE, step_count, pct_start=0.05, anneal_strategy="linear"
    )
    for _ in trange(step_count, desc="training the speaker network", unit="step", delay=1):
        power, labels = sampler.draw_batch()
        embeddings = network(power.flatten(0, 2)).unflatten(0, power.shape[:3])
        optimizer.zero_grad()
        torch.autograd.backward(compute_contrastive_loss(embeddings, labels))
        optimizer.step()
        schedule.step()
    return network.eval()


def compute_contrastive_loss(embeddings: Tensor, labels: Tensor) -> Tensor:
    """InfoNCE on [2, voices, slices, width]: each part of an excerpt must find the other one."""
    centroids = functional.normalize(embeddings.sum(2), dim=2).flip(0)
    is_excluded = (labels[:, None] == labels).fill_diagonal_(False)
    losses = []
    for slice_count, factor in INVERSE_TEMPERATURES.items():
        anchors = functional.normalize(
            torch.unflatten(embeddings, 2, (-1, slice_count)).sum(3), dim=3
        )
        logits = factor * torch.einsum("evaw,ecw->eavc", anchors, centroids)
        log_probabilities = logits.masked_fill(is_excluded, -torch.inf).log_softmax(3)
        losses.append(-log_probabilities.diagonal(dim1=2, dim2=3).mean())
    return torch.stack(losses).mean()


@torch.no_grad()
def fit_plda(
    network: TrainableSpeakerNetwork, spectrograms: Sequence[Spectrogram]
) -> tuple[SpeakerNetwork, SpeakerSettings]:
    """Diagonalise the embeddings' covariances within and between clips together."""
    embeddings = []
    for spectrogram in spectrograms:
        power = torch.from_numpy(spectrogram).float().exp()
        embeddings.append(network(power.unfold(0, SLICE_FRAMES, SLICE_HOP_FRAMES).mT).numpy())
    means = np.array([rows.mean(axis=0) for rows in embeddings], np.float64)
    deviations = np.vstack([rows - mean for rows, mean in zip(embeddings, means, strict=True)])
    within = deviations.T @ deviations / (len(deviations) - len(means))
    variances, transform = eigh(np.cov(means.T), within)
    # A clip's mean has a sampling variance of its own, which is not the speaker's.
    variances = np.maximum(variances - len(means) / len(deviations), MIN_VARIANCE)
    settings = SpeakerSettings(
        slice_samples=SLICE_SAMPLES, variances=tuple(np.round(variances, 4).tolist())
    )
    offset = -means.mean(axis=0) @ transform
    return network.export_weights(transform, offset.astype(np.float32)), settings
