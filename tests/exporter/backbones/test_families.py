"""Each encoder family's graph against transformers."""

import numpy as np
import pytest
import torch
import transformers

from helpers.backbones import (
    TINY,
    compute_reference_taps,
    compute_w2v_bert_input,
    load_whisper_encoder_and_input,
    normalize_variance,
    save_random_w2v_bert,
    save_random_wavlm,
)
from helpers.support import ROOT
from snap_agent import ConfigError
from snap_agent.model.runtime import Runtime
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.backbones.registry import open_backbone
from snap_exporter.graph.head import normalize_rows
from snap_exporter.recipe import Encoder, Recipe, load_recipe

pytestmark = pytest.mark.slow

BLOCKS = np.random.default_rng(0).standard_normal((2, 32_000), np.float32) * np.hanning(32_000)
BLOCKS = BLOCKS.astype(np.float32)
REAL_ENCODERS = load_recipe(ROOT / "tests/data/release-0.2.0/recipe.yaml").encoders


@pytest.fixture
def speech_blocks(speech):
    """One genuine block and one synthetic block."""
    return speech[[1, 5]]


def assert_taps_match(encoder, blocks, expected, tolerance=1e-4):
    graph_builder = EncoderGraphBuilder.from_recipe(Recipe(encoders=(encoder,)))
    [pooled] = Runtime(graph_builder.build_float_graph().SerializeToString(), "cpu").run(
        {"blocks": blocks}
    )
    taps = np.split(pooled, np.cumsum(graph_builder.tap_widths)[:-1], axis=1)
    for actual_tap, expected_tap in zip(taps, expected, strict=True):
        assert (normalize_rows(actual_tap) * normalize_rows(expected_tap)).sum(
            axis=1
        ).min() >= 0.9999
        # A cosine alone would pass a small fault, such as a wrong position bias.
        np.testing.assert_allclose(
            actual_tap, expected_tap, atol=tolerance * np.abs(expected_tap).max()
        )


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"prefix": "wavlm.", "old_names": False, "conv_bias": True},
        {"feat_extract_norm": "group", "do_stable_layer_norm": False},
        {"num_buckets": 16, "max_bucket_distance": 40},
    ],
)
def test_wavlm_matches_transformers(tmp_path, layout):
    model = save_random_wavlm(tmp_path, **TINY, initializer_range=0.1, **layout)
    encoder = Encoder(str(tmp_path), layers=(0, 1, 2), neurons=(2,))
    assert_taps_match(
        encoder, BLOCKS, compute_reference_taps(model, normalize_variance(BLOCKS), encoder)
    )


def test_real_wav2vec_matches_transformers(speech_blocks):
    encoder = REAL_ENCODERS[0]
    model = transformers.Wav2Vec2Model.from_pretrained(encoder.backbone, revision=encoder.revision)
    expected = compute_reference_taps(model.eval(), normalize_variance(speech_blocks), encoder)
    # Real speech can leave a channel of the group norm nearly empty, which magnifies rounding.
    assert_taps_match(encoder, speech_blocks, expected, tolerance=1e-2)


def test_real_whisper_matches_transformers(speech_blocks):
    encoder = REAL_ENCODERS[1]
    model, mel = load_whisper_encoder_and_input(encoder.backbone, encoder.revision, speech_blocks)
    assert_taps_match(encoder, speech_blocks, compute_reference_taps(model, mel, encoder))


def test_harmonic_spectrogram_matches_torch(speech_blocks):
    encoder = REAL_ENCODERS[2]
    model, _ = load_whisper_encoder_and_input(encoder.backbone, encoder.revision, speech_blocks)
    audio, window = torch.tensor(0.1 * normalize_variance(speech_blocks)), torch.hann_window(1024)
    power = torch.stft(audio, 1024, 160, window=window, return_complex=True)[..., :-1].abs() ** 2
    step_hz = 1400 / 81
    off_centre = (torch.arange(513) * 16_000 / 1024 / step_hz - torch.arange(1, 81)[:, None]).abs()
    level = ((1 - off_centre).clamp(0) / step_hz @ power * 400 / 1024).clamp(1e-10).log10()
    level = level.clamp(level.amax(dim=(1, 2), keepdim=True) - 8)
    assert_taps_match(encoder, speech_blocks, compute_reference_taps(model, level / 4 + 1, encoder))


@pytest.mark.parametrize("prefix", ["", "wav2vec2_bert."])
def test_w2v_bert_matches_transformers(tmp_path, prefix):
    model = save_random_w2v_bert(tmp_path, prefix)
    encoder = Encoder(str(tmp_path), layers=(0, 1, 2), neurons=(1, 4, 5))
    assert_taps_match(
        encoder, BLOCKS, compute_reference_taps(model, compute_w2v_bert_input(BLOCKS), encoder)
    )


def test_real_w2v_bert_matches_transformers(starter, speech_blocks):
    [shipped] = starter.recipe.encoders
    checkpoint = open_backbone(shipped).checkpoint
    config = transformers.Wav2Vec2BertConfig(**checkpoint.config | {"num_hidden_layers": 4})
    model = transformers.Wav2Vec2BertModel(config).eval()
    # From the tensors that were fetched, as the whole checkpoint is five times their size.
    names = model.state_dict().keys() - {"masked_spec_embed"}
    model.load_state_dict(
        {name: torch.tensor(checkpoint.tensors[name]) for name in names}, strict=False
    )
    encoder = Encoder(shipped.backbone, (3,), (6, 7, 8), shipped.revision)
    expected = compute_reference_taps(model, compute_w2v_bert_input(speech_blocks), encoder)
    assert_taps_match(encoder, speech_blocks, expected, tolerance=1e-3)


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [("std", lambda x: x.std(axis=1)), ("root_rms", lambda x: np.mean(x**2, axis=1) ** 0.25)],
)
def test_pooling_matches_numpy(tmp_path, pooling, pool):
    model = save_random_wavlm(tmp_path, **TINY)
    recipe = Recipe(encoders=(Encoder(str(tmp_path), (1,)),), pooling=(pooling,))
    graph = EncoderGraphBuilder.from_recipe(recipe).build_float_graph().SerializeToString()
    states = model(
        torch.tensor(normalize_variance(BLOCKS)), output_hidden_states=True
    ).hidden_states
    expected = pool(states[1].detach().numpy())
    np.testing.assert_allclose(Runtime(graph).run({"blocks": BLOCKS})[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "expected_message"),
    [
        ({"layers": (4,)}, "has only 3"),
        ({"neurons": (7,)}, "has only 6"),
        ({"layers": (1,), "spectrogram": "harmonics"}, "does not support spectrogram"),
        ({"layers": (1,), "sha256": "0" * 64}, "SHA-256"),
    ],
)
def test_encoder_incompatible_with_its_backbone_is_rejected(tmp_path, keys, expected_message):
    save_random_w2v_bert(tmp_path)
    with pytest.raises(ConfigError, match=expected_message):
        open_backbone(Encoder(str(tmp_path), **keys))
