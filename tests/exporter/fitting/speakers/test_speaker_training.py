"""Training the speaker network, and its ONNX graph."""

import numpy as np
import pytest
import torch

from helpers.support import write_wav
from snap_agent import ConfigError
from snap_exporter.data.datasets import Clip
from snap_exporter.fitting.speakers import training
from snap_exporter.fitting.speakers.excerpts import (
    SLICE_FRAMES,
    SLICE_HOP_FRAMES,
    compute_log_spectrogram,
)
from snap_exporter.fitting.speakers.network import EMBEDDING_WIDTH, TrainableSpeakerNetwork
from snap_exporter.graph.speakers import embed_slices
from snap_exporter.metrics import compute_eer

pytestmark = pytest.mark.slow


def test_graph_matches_torch(genuine):
    torch.manual_seed(0)
    network = TrainableSpeakerNetwork()
    power = torch.from_numpy(compute_log_spectrogram(genuine[:160_000])).float().exp()
    slices = power.unfold(0, SLICE_FRAMES, SLICE_HOP_FRAMES).mT
    with torch.no_grad():
        for _ in range(30):  # sets the running statistics that are folded into the weights
            network(slices)
        expected = network.eval()(slices).numpy()
    identity = np.eye(EMBEDDING_WIDTH, dtype=np.float32)
    actual = embed_slices(network.export_weights(identity, 0 * identity[0]), genuine[:160_000])
    np.testing.assert_allclose(actual, expected, atol=0.02)
    assert expected.std(axis=0).mean() > 0.05


def test_fitted_network_separates_held_out_speech(voices, tmp_path):
    clips = [
        Clip(
            write_wav(tmp_path / f"{name}{start}.wav", samples[start : start + 48_000]), True, tags
        )
        for name, samples in voices.items()
        for start in range(0, 60_000, 4000)
        for tags in [{"speaker": name, "source": "test"}]
    ]
    network, settings = training.fit_speaker_network(clips, step_count=25)
    assert len(settings.variances) == EMBEDDING_WIDTH
    held_out = [embed_slices(network, samples[108_000:140_000]) for samples in voices.values()]
    halves = np.concatenate([rows.reshape(2, 4, -1).mean(axis=1) for rows in held_out])
    first, second = np.triu_indices(len(halves), 1)
    distances = np.linalg.norm(halves[first] - halves[second], axis=1)
    assert compute_eer(distances, first // 2 != second // 2) < 0.25
    with pytest.raises(ConfigError, match="set speaker_steps to 0"):
        training.fit_speaker_network(clips[:3], step_count=25)
