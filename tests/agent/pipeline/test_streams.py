"""Invariance of a stream's events to chunking, batching, level and channel layout."""

from dataclasses import replace
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers.support import compute_logit, filter_by_type, require_dependency, run_ffmpeg, write_wav
from snap_agent import Alert, Clear, Detector, Gap, InputError, Score, Summary
from snap_agent.audio.reader import read_mono

SECONDS = np.arange(20 * 16_000) / 16_000


@pytest.fixture(scope="module")
def stub_detector(stub_model_path):
    return Detector(stub_model_path)


@cache
def score_original(detector, path):
    return detector.score_file(path)


@pytest.fixture(scope="module")
def excerpt_paths(genuine, synthetic, tmp_path_factory):
    directory = tmp_path_factory.mktemp("excerpts")
    return {
        name: write_wav(directory / f"{name}.wav", samples[:112_000])
        for name, samples in {"genuine": genuine, "synthetic": synthetic}.items()
    }


def stream_samples(detector, samples, rate=16_000, split_indices=()):
    stream = detector.stream(rate, 1 if samples.ndim == 1 else samples.shape[1])
    edges = [0, *sorted(split_indices), len(samples)]
    return [
        event for start, end in pairwise(edges) for event in stream.push(samples[start:end])
    ] + stream.close()


def get_verdicts(detector, samples):
    summaries = filter_by_type(stream_samples(detector, samples), Summary)
    return {summary.origin.channel: summary.verdict for summary in summaries}


def check_chunking_invariance(detector, genuine, synthetic, rate, channels, fractions, step):
    channel_samples = np.stack([synthetic[:96_000], genuine[:96_000]], axis=1)[:, :channels]
    samples = soxr.resample(channel_samples, 16_000, rate)
    split_indices = [
        *(int(fraction * len(samples)) for fraction in fractions),
        *range(0, len(samples), step),
    ]
    whole = stream_samples(detector, samples, rate)
    chunked = stream_samples(detector, samples, rate, split_indices)
    assert len(filter_by_type(whole, Score)) >= 2 * channels
    for expected, actual in zip(whole, chunked, strict=True):
        assert actual.origin.channel == expected.origin.channel
        actual = replace(actual, origin=expected.origin)
        if hasattr(expected, "p_synthetic"):
            assert actual.p_synthetic == pytest.approx(expected.p_synthetic, abs=0.01)
            actual = replace(actual, p_synthetic=expected.p_synthetic)
        assert actual == expected


FORMATS = [(16_000, 1), (8000, 2), (44_100, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(("rate", "channels"), FORMATS)
@settings(max_examples=8)
@given(fractions=st.lists(st.floats(0, 1), min_size=1, max_size=40), step=st.integers(97, 50_000))
def test_any_chunking_gives_the_same_events(
    stub_detector, genuine, synthetic, rate, channels, fractions, step
):
    check_chunking_invariance(stub_detector, genuine, synthetic, rate, channels, fractions, step)


@pytest.mark.parametrize(("rate", "channels"), FORMATS)
def test_chunking_does_not_change_the_default_model_events(
    detector, genuine, synthetic, rate, channels
):
    fractions = np.random.default_rng(rate).random(20)
    check_chunking_invariance(detector, genuine, synthetic, rate, channels, fractions, 997)


def test_score_is_independent_of_other_blocks_in_batch(detector, genuine):
    block = genuine[16_000:48_000]
    others = [1000 * np.sign(genuine[:32_000]), np.eye(1, 32_000, 99, np.float32)[0], 0 * block]
    [alone] = detector.model.score_blocks([block], [], [[0]]).logits
    batched = detector.model.score_blocks([*others, block], [], [[0], [1], [2], [3]]).logits
    assert batched[3] == pytest.approx(alone, abs=0.04)  # 0.01 in probability, at the steepest


def test_clone_in_mid_call_alerts_as_a_speaker_of_its_own(detector, genuine, synthetic):
    events = stream_samples(detector, np.concatenate([genuine, synthetic, genuine]))
    [alert], [summary] = (filter_by_type(events, event_type) for event_type in (Alert, Summary))
    assert len(genuine) < alert.end_s * 16_000 < len(genuine) + len(synthetic)
    assert summary.p_synthetic >= alert.p_synthetic > detector.threshold
    assert [speaker.verdict for speaker in summary.speakers] == ["not_detected", "synthetic"]
    assert (summary.verdict, summary.alerts, alert.speaker) == ("synthetic", 1, 1)
    assert not filter_by_type(events, Clear)


def test_alert_clears_when_the_same_speaker_scores_low_again(stub_detector, quiet, loud):
    events = stream_samples(stub_detector, np.concatenate([quiet, loud, quiet]))
    [alert], [clear] = (filter_by_type(events, event_type) for event_type in (Alert, Clear))
    assert len(quiet) < alert.end_s * 16_000 < len(quiet) + len(loud) < clear.end_s * 16_000
    assert alert.p_synthetic > stub_detector.threshold > clear.p_synthetic


def test_event_times_include_leading_silence(stub_detector, synthetic):
    events = stream_samples(
        stub_detector, np.concatenate([np.zeros(80_000, np.float32), synthetic])
    )
    assert 5 <= filter_by_type(events, Score)[0].start_s < 5.5


@pytest.mark.parametrize("speech", ["genuine", "synthetic"])
@pytest.mark.parametrize(
    "ffmpeg_options",
    [
        "-ar 22050",
        "-ar 44100",
        "-ar 48000 -c:a pcm_s24le",
        "-af volume=-24dB -c:a pcm_f32le",
        "-af dcshift=0.1",
        "-af adelay=2345",
        "-af aresample=44100,adelay=777",
    ],
)
def test_score_is_invariant_to_resampling_gain_and_delay(
    detector, excerpt_paths, tmp_path, speech, ffmpeg_options
):
    original = excerpt_paths[speech]
    [before] = score_original(detector, original)
    [after] = detector.score_file(run_ffmpeg(original, tmp_path / "changed.wav", ffmpeg_options))
    assert after.verdict == before.verdict
    assert compute_logit(after.p_synthetic) == pytest.approx(
        compute_logit(before.p_synthetic), abs=0.5
    )


def test_quiet_recording_in_16_bits_keeps_its_verdict(detector, genuine, synthetic):
    """Quantization noise masks the weakest bands, so the score changes: see docs/accuracy.md."""
    actual = [
        get_verdicts(detector, np.rint(samples * 2048).astype(np.int16))
        for samples in (genuine, synthetic)
    ]
    assert actual == [{None: "not_detected"}, {None: "synthetic"}]


def test_stereo_call_is_two_streams(detector, genuine, synthetic):
    call = np.stack([genuine[: len(synthetic)], synthetic], axis=1)
    assert get_verdicts(detector, call) == {0: "not_detected", 1: "synthetic"}


@pytest.mark.parametrize("gain", [1, -1, 0.3])
def test_duplicate_channels_are_one_stream(detector, synthetic, gain):
    assert get_verdicts(detector, np.stack([synthetic, gain * synthetic], 1)) == {0: "synthetic"}


def test_silent_channel_does_not_mask_other_channel(detector, synthetic):
    call = np.stack([0 * synthetic, synthetic], axis=1)
    assert get_verdicts(detector, call) == {0: "too_little_speech", 1: "synthetic"}


def test_channels_that_diverge_after_identical_start_are_two_streams(detector, genuine, synthetic):
    left = np.concatenate([genuine[:80_000], 0 * synthetic])
    call = np.stack([left, np.concatenate([genuine[:80_000], synthetic])], axis=1)
    assert get_verdicts(detector, call) == {0: "not_detected", 1: "synthetic"}


def test_echo_does_not_flag_genuine_channel(detector, genuine, synthetic):
    call = np.stack([np.append(genuine, 0.05 * synthetic), np.append(0 * genuine, synthetic)], 1)
    assert get_verdicts(detector, call) == {0: "not_detected", 1: "synthetic"}


def generate_tones(*frequencies_hz, on_s=1.0, period_s=1.0):
    samples = sum(np.sin(2 * np.pi * frequency_hz * SECONDS) for frequency_hz in frequencies_hz)
    return 0.2 * samples * (SECONDS % period_s < on_s)


NOT_SPEECH = {
    "silence": 0 * SECONDS,
    "offset": 0 * SECONDS + 0.3,
    "hiss": np.random.default_rng(0).normal(0, 0.05, len(SECONDS)),
    "dither": np.random.default_rng(0).integers(-1, 2, len(SECONDS)) / 32768,
    "hum": generate_tones(50, 150, 250),
    "dial tone": generate_tones(350, 440),
    "ring tone": generate_tones(440, 480, on_s=2, period_s=6),
    "busy tone": generate_tones(425, on_s=0.5),
    "dtmf": generate_tones(770, 1336, on_s=0.1, period_s=0.2),
    "nan": np.nan * SECONDS,
    "nothing": SECONDS[:0],
}


@pytest.mark.parametrize("name", NOT_SPEECH)
def test_non_speech_is_not_scored(stub_detector, name):
    [summary] = filter_by_type(stream_samples(stub_detector, NOT_SPEECH[name]), Summary)
    verdict = "incomplete" if name == "nan" else "too_little_speech"
    assert (summary.verdict, summary.p_synthetic) == (verdict, None)


@pytest.mark.parametrize("rate", [8000, 16_000, 22_050])
@pytest.mark.parametrize(
    "encoding",
    ["a.mp3 -b:a 8k", "a.mp3 -b:a 16k", "a.mp3 -q:a 9", "a.wav -c:a pcm_u8", "a.wav -c:a pcm_alaw"],
)
@pytest.mark.parametrize("step", [2**-15, 2**-7])
def test_encoded_silence_is_not_scored(stub_detector, tmp_path, rate, encoding, step):
    dither = np.rint(np.random.default_rng(0).triangular(-1, 0, 1, 30 * rate)) * step
    name, options = encoding.split(maxsplit=1)
    file = run_ffmpeg(write_wav(tmp_path / "in.wav", dither, rate), tmp_path / name, options)
    assert stub_detector.score_file(file)[0].verdict == "too_little_speech"


def test_quiet_speech_is_scored_only_above_dither_level(detector, synthetic):
    unit = synthetic / np.abs(synthetic).max()
    assert get_verdicts(detector, unit * 2**-9) == {None: "synthetic"}
    assert get_verdicts(detector, unit * 2**-14) == {None: "too_little_speech"}


@pytest.mark.slow
def test_hold_music_is_not_scored(stub_detector):
    tracks = sorted(Path("/usr/share/asterisk/moh").glob("*.wav"))
    require_dependency(tracks, "Debian's asterisk-moh-opsound-wav")
    assert {get_verdicts(stub_detector, read_mono(track))[None] for track in tracks} == {
        "too_little_speech"
    }


def test_minimum_speech_duration(detector, synthetic):
    assert get_verdicts(detector, synthetic[16_000:32_000]) == {None: "too_little_speech"}
    assert get_verdicts(detector, synthetic[16_000:42_000]) != {None: "too_little_speech"}


def test_invalid_samples_are_a_gap(detector, synthetic):
    corrupted = synthetic.copy()
    corrupted[64_000:72_000], corrupted[72_000:80_000] = np.nan, np.inf
    events = stream_samples(detector, corrupted, split_indices=range(0, len(corrupted), 1000))
    assert [(gap.start_s, gap.end_s) for gap in filter_by_type(events, Gap)] == [(4, 5)]
    assert filter_by_type(events, Summary)[0].verdict == "synthetic"


def test_pcm_stream_scores_like_the_file(detector, genuine, tmp_path):
    [from_file] = detector.score_file(write_wav(tmp_path / "a.wav", genuine))
    streamed = stream_samples(detector, np.rint(genuine * 32767).astype(np.int16))[-1]
    assert streamed.p_synthetic == pytest.approx(from_file.p_synthetic, abs=1e-3)


def test_invalid_stream_arguments_raise_input_error(stub_detector):
    stream = stub_detector.stream(8000)
    with pytest.raises(InputError, match="channels=1"):
        stream.push(np.zeros((2, 100)))
    with pytest.raises(InputError, match="int64"):
        stream.push(np.arange(100))
    with pytest.raises(InputError, match="uint8"):
        stream.push(np.zeros(100, np.uint8))
    stream.close()
    with pytest.raises(InputError, match="closed"):
        stream.push(np.zeros(100))
    with pytest.raises(InputError, match="sample rate"):
        stub_detector.stream(16)


@pytest.mark.slow
def test_expected_recall_falls_in_noise_and_with_a_stricter_threshold(detector, genuine, tmp_path):
    speech = genuine[:96_000]
    noisy = speech + np.random.default_rng(0).normal(0, speech.std() / 3, len(speech))
    clean_file, noisy_file = (
        write_wav(tmp_path / name, samples)
        for name, samples in (("a.wav", speech), ("b.wav", noisy))
    )
    [clean], [rough] = map(detector.score_file, (clean_file, noisy_file))
    [strict] = Detector(provider="cpu", threshold=0.999).score_file(clean_file)
    assert max(rough.expected_recall, strict.expected_recall) < clean.expected_recall - 0.1
