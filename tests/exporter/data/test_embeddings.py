"""Training embeddings match those at inference, and the cache never returns stale ones."""

import numpy as np
import onnx
import pytest

from helpers.support import compute_logit, filter_by_type, find_executable, write_wav
from snap_agent import Detector, Score
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data import embeddings
from snap_exporter.data.augmentation.presets import create_views
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Embedder, EmbeddingCache, read_clip_blocks
from snap_exporter.graph.head import pool_sliding_windows

ENCODER_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
snap (float[blocks, samples] blocks, float[route] route) => (float[blocks, 1] pooled)
<int64[1] time = {1}> { pooled = ReduceMax(blocks, time) }
"""
# By preprocessing version and view: the block count, and the level in dB of each 2 kHz band.
EXPECTED_PREPROCESSING = {
    2: {
        "clean": (23, [17.9, 5.3, -3.0, -17.5]),
        "telephone": (26, [17.9, 7.1, -26.1, -28.5]),
        "compressed": (21, [20.6, 4.3, -22.7, -24.3]),
        "stretched": (24, [15.4, 2.7, -5.6, -20.5]),
        "noisy": (23, [9.5, -3.6, -31.2, -33.6]),
        "reverberant": (21, [22.5, 9.4, -16.3, -17.9]),
        "narrowband": (21, [18.3, 8.3, -26.9, -29.0]),
        "wideband": (23, [16.7, 4.1, -4.2, -18.7]),
        "mobile": (23, [13.9, -2.4, -28.5, -30.1]),
        "suppressed": (23, [18.0, 6.5, -2.0, -16.7]),
        "revoiced": (25, [17.9, 5.3, -20.8, -22.5]),
    }
}


@pytest.mark.slow
def test_stereo_call_gives_same_logits_in_training_and_inference(
    fitted_directory, genuine, tmp_path
):
    noise = np.random.default_rng(0).normal(0, 0.2, len(genuine))  # louder than the speech
    call = write_wav(tmp_path / "call.wav", np.stack([noise, genuine], axis=1), 17_000)
    model = FittedModel.load(fitted_directory)
    builder = EncoderGraphBuilder.from_recipe(model.recipe)
    graph = builder.build_quantized_graph(model.metadata.float_parts)
    embedder = Embedder(graph, model.recipe.block_samples)
    [example] = embedder.embed_clips([Clip(call, False)])
    scores = filter_by_type(Detector(fitted_directory).scan(call), Score)
    expected = [compute_logit(score.p_synthetic) for score in scores]
    assert len(expected) > 10
    actual = model.head.compute_logits(pool_sliding_windows(example.load_pooled(), 4))
    np.testing.assert_allclose(actual, expected, atol=0.05)
    assert embedder.cache_file.stat().st_mode & 0o077 == 0


def test_cache_misses_exactly_when_an_input_changes(genuine, tmp_path, monkeypatch):
    clip = Clip(write_wav(tmp_path / "a.wav", genuine[:48_000]), False)
    stored_keys, put = [], EmbeddingCache.put

    def record_put(cache, key, pooled):
        stored_keys.append(key)
        put(cache, key, pooled)

    def is_cache_miss(clip=clip, graph=ENCODER_GRAPH, block_samples=16_000, view="clean"):
        stored_keys.clear()
        Embedder(onnx.parser.parse_model(graph), block_samples, "cpu").embed_clips([clip], view)
        return bool(stored_keys)

    monkeypatch.setattr(EmbeddingCache, "put", record_put)
    assert is_cache_miss()
    assert not is_cache_miss()
    assert not is_cache_miss(Clip(write_wav(tmp_path / "copy.wav", genuine[:48_000]), True))
    assert is_cache_miss(graph=ENCODER_GRAPH.replace("ReduceMax", "ReduceMin"))
    assert is_cache_miss(block_samples=8000)
    assert is_cache_miss(view="revoiced")
    for name, value in [
        ("PREPROCESSING_VERSION", embeddings.PREPROCESSING_VERSION + 1),
        ("PREPROCESSING_LIBRARIES", ("numpy",)),
        ("load_vad_graph", lambda: b"another graph"),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(embeddings, name, value)
            assert is_cache_miss(), name
    assert not is_cache_miss()
    write_wav(clip.path, genuine[16_000:64_000])
    assert is_cache_miss()


def test_cache_key_depends_on_provider():
    keys = {embeddings.compute_cache_key(b"", 16_000, provider) for provider in ("cpu", "cuda")}
    assert len(keys) == 2


@pytest.mark.parametrize("view", create_views())
def test_preprocessing_output_matches_its_version(genuine, tmp_path, view):
    """If a deliberate change fails this, increment PREPROCESSING_VERSION and update the values."""
    find_executable("sox")
    blocks = read_clip_blocks(write_wav(tmp_path / "a.wav", genuine[:96_000]), 4000, view)
    power = np.abs(np.fft.rfft(blocks)[:, 1:]) ** 2
    band_power = power.reshape(len(blocks), 4, -1).mean(axis=(0, 2))
    block_count, levels_db = EXPECTED_PREPROCESSING[embeddings.PREPROCESSING_VERSION][view]
    assert len(blocks) == block_count
    assert 10 * np.log10(band_power) == pytest.approx(levels_db, abs=0.5)
