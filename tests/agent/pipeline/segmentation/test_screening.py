"""Exclusion of known prompts and echo, and the selection of channels and times."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import lfilter

from helpers.support import (
    concatenate_speech,
    filter_by_type,
    get_error_messages,
    get_speech_durations,
    run_ffmpeg,
    segment_files,
    segment_samples,
    write_wav,
)
from snap_agent import ConfigError, Detector, Skipped, Start
from snap_agent.app.api.prompts import load_prompts
from snap_agent.pipeline.items import Ended, Speech
from snap_agent.pipeline.segmentation.segmenter import Selection
from snap_exporter.data.augmentation.presets import CHANNEL_CONDITIONS

GREETING = "Thank you for calling. Your call may be recorded for training."


@pytest.fixture(scope="module")
def greeting(synthesize_speech):
    return synthesize_speech(GREETING)


@pytest.fixture(scope="module")
def prompts(greeting, synthesize_speech, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prompts")
    write_wav(directory / "greeting.wav", greeting)
    write_wav(
        directory / "hold.wav", synthesize_speech("All of our agents are busy. Please hold.", "rms")
    )
    return load_prompts([directory])


def get_skipped_spans(samples, prompts, **options):
    items = segment_samples(samples, prompts=prompts, **options)
    return [(item.start_s, item.end_s) for item in filter_by_type(items, Skipped)]


@pytest.mark.parametrize("condition", ["g711", "gsm", "opus8", "noise"])
@settings(max_examples=4)
@given(lead_samples=st.integers(0, 100_000), gain=st.floats(0.05, 1))
@pytest.mark.slow
def test_prompt_is_skipped_in_any_channel_condition(
    prompts, greeting, genuine, condition, lead_samples, gain
):
    call = gain * np.concatenate([genuine[:lead_samples], greeting, genuine[-80_000:]])
    actual = get_skipped_spans(
        CHANNEL_CONDITIONS[condition](call, np.random.default_rng(0)), prompts
    )
    start_s, length_s = lead_samples / 16_000, len(greeting) / 16_000
    assert start_s - 0.1 < actual[0][0] and actual[-1][1] < start_s + length_s + 0.1
    assert sum(end - start for start, end in actual) > length_s - 0.9  # it has silent ends


@settings(max_examples=5)
@given(split_indices=st.lists(st.integers(0, 200_000), max_size=30))
@pytest.mark.slow
def test_chunking_does_not_change_what_is_skipped(prompts, greeting, genuine, split_indices):
    call = np.concatenate([genuine[:50_000], greeting, genuine[-80_000:]])
    whole, chunked = (
        segment_samples(call, prompts=prompts, split_indices=indices)
        for indices in ([], split_indices)
    )
    assert filter_by_type(whole, Skipped) == filter_by_type(chunked, Skipped) != []
    np.testing.assert_array_equal(concatenate_speech(whole), concatenate_speech(chunked))


def test_same_voice_with_other_words_is_not_skipped(prompts, synthetic, synthesize_speech):
    call = np.append(
        synthesize_speech("Thank you for waiting. Your card may be blocked for now."), synthetic
    )
    items = segment_samples(call, prompts=prompts)
    assert not filter_by_type(items, Skipped)
    np.testing.assert_array_equal(
        concatenate_speech(items), concatenate_speech(segment_samples(call))
    )


def test_voice_overlapping_or_interrupting_a_prompt_is_retained(prompts, greeting, genuine):
    voice, mixture = genuine[16_000:40_000], greeting.copy()
    mixture[32_000:56_000] += voice * (0.7 * greeting.std() / voice.std())
    actual = get_skipped_spans(mixture, prompts)
    assert actual and sum(max(0, min(end, 3.5) - max(start, 2)) for start, end in actual) < 0.4
    [(_, end_s)] = get_skipped_spans(
        np.append(greeting[:40_000], 0.05 * genuine[16_000:80_000]), prompts
    )
    assert end_s == pytest.approx(2.5, abs=0.2)


def test_greeting_alerts_unless_it_is_ignored(detector, greeting, genuine, tmp_path):
    call = write_wav(tmp_path / "call.wav", np.append(greeting, genuine[:128_000]))
    [plain] = detector.score_file(call)
    [(start_s, end_s)] = plain.spans
    assert (start_s, end_s) == pytest.approx((0, len(greeting) / 16_000), abs=0.6)
    ignoring = Detector(ignore=write_wav(tmp_path / "greeting.wav", greeting))
    assert ignoring.score_file(call)[0].verdict == "not_detected"


def test_too_short_prompt_is_rejected(greeting, tmp_path):
    with pytest.raises(ConfigError, match="too little"):
        load_prompts([write_wav(tmp_path / "a.wav", greeting[:6000])])


def simulate_echo(far, delay_ms, level_db):
    echo = lfilter([0.5, 0.3, -0.2], [1, -0.4], np.pad(far, (round(16 * delay_ms), 0))[: len(far)])
    return echo * (far.std() / echo.std() * 10 ** (level_db / 20))


@settings(max_examples=12)
@given(delay_ms=st.floats(1, 400), level_db=st.floats(-30, -10))
@pytest.mark.slow
def test_echo_counts_only_for_its_origin(genuine, synthetic, delay_ms, level_db):
    far, near = np.pad(synthetic, (0, 96_000)), np.pad(genuine[:96_000], (len(synthetic), 0))
    with_echo = get_speech_durations(
        segment_samples(np.stack([far, near + simulate_echo(far, delay_ms, level_db)], 1))
    )
    assert with_echo == pytest.approx(
        get_speech_durations(segment_samples(np.stack([far, near], 1))), abs=0.6
    )


def test_near_end_speech_over_an_echo_is_retained(genuine, synthetic):
    near = genuine[: len(synthetic)] * (synthetic.std() / genuine.std())
    actual = get_speech_durations(
        segment_samples(np.stack([synthetic, near + simulate_echo(synthetic, 120, -20)], 1))
    )
    assert actual[1] > 0.85 * get_speech_durations(segment_samples(near))[None]


def test_echo_in_another_track(synthetic, synthetic_wav, tmp_path):
    echo = write_wav(tmp_path / "echo.wav", simulate_echo(synthetic, 200, -15))
    for tracks, echo_track in ("-map 0 -map 1", "1"), ("-map 1 -map 0", None):
        actual = get_speech_durations(
            segment_files(run_ffmpeg(synthetic_wav, tmp_path / "a.mka", f"-i {echo} {tracks}"))
        )
        assert actual.pop(echo_track) < 0.5 < 9 < actual.popitem()[1]


@pytest.mark.parametrize("delay_ms", [0.5, 3, 20])
def test_two_microphones_on_one_voice_do_not_cancel(synthetic, delay_ms):
    actual = get_speech_durations(
        segment_samples(np.stack([synthetic, simulate_echo(synthetic, delay_ms, 0)], 1))
    )
    assert max(actual.values()) > 9


def test_echo_of_an_unselected_channel_is_excluded(synthetic):
    call = np.stack([synthetic, simulate_echo(synthetic, 60, -20)], 1)
    assert get_speech_durations(segment_samples(call, selection=Selection((1,)))) == {
        1: pytest.approx(0, abs=0.3)
    }


def test_selected_channel_is_scored_even_if_it_is_a_duplicate(synthetic):
    items = segment_samples(np.stack([synthetic, synthetic], 1), selection=Selection((1,)))
    assert [item.origin.channel for item in filter_by_type(items, Start)] == [1]
    assert get_speech_durations(items)[1] > 9


def test_start_and_end_keep_the_recordings_times(genuine):
    items = segment_samples(
        genuine, split_indices=range(0, 400_000, 7001), selection=Selection((), 8, 15)
    )
    excerpt_items = segment_samples(genuine[128_000:240_000])
    np.testing.assert_array_equal(concatenate_speech(items), concatenate_speech(excerpt_items))
    first, expected = (
        filter_by_type(result, Speech)[0].block.start_sample for result in (items, excerpt_items)
    )
    assert (first - expected, filter_by_type(items, Ended)[0].audio_samples) == (128_000, 112_000)


@pytest.mark.parametrize("selection", [Selection((1,)), Selection((), 60)])
def test_selection_outside_the_recording_is_an_error(genuine, selection):
    assert len(get_error_messages(segment_samples(genuine, selection=selection))) == 1


def test_spans_follow_the_turns(detector, genuine, synthetic, tmp_path):
    turns = [genuine[:112_000], synthetic[:80_000], genuine[-96_000:], synthetic[80_000:]]
    pause = np.zeros(5000)
    call = np.concatenate([chunk for turn in turns for chunk in (turn, pause)])
    edges_s = np.cumsum([len(turn) + len(pause) for turn in turns]) / 16_000
    [summary] = detector.score_file(write_wav(tmp_path / "a.wav", call))
    expected_spans = edges_s.reshape(2, 2) - [0, len(pause) / 16_000]
    np.testing.assert_allclose(summary.spans, expected_spans, atol=0.7)
    assert edges_s[0] < summary.first_alert_s < edges_s[1] + 2
