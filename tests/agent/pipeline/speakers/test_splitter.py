"""Speaker tracking and per-speaker blocks, on generated embeddings with known speakers."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers.support import filter_by_type, segment_samples
from snap_agent.model.contract import SpeakerSettings
from snap_agent.pipeline.items import Block, Speech
from snap_agent.pipeline.speakers.splitter import MAX_TRACKS, SpeakerSplitter

BLOCK_SAMPLES, SLICE_SAMPLES, WIDTH = 32_000, 4000, 32
SETTINGS = SpeakerSettings(slice_samples=SLICE_SAMPLES, variances=(4.0,) * WIDTH)
VOICES = np.random.default_rng(0).normal(0, 2, (200, WIDTH))


def generate_blocks(turns, pause_samples=5000):
    """Yield a gate's blocks for (voice, samples) turns. Each sample's value is its voice."""
    voices = np.repeat(*zip(*turns, strict=True))
    turn_indices = np.repeat(np.arange(len(turns)), [length for _, length in turns])
    positions = np.arange(len(voices)) + pause_samples * turn_indices
    for start in range(0, len(voices) - BLOCK_SAMPLES + 1, BLOCK_SAMPLES):
        indices = positions[start : start + BLOCK_SAMPLES]
        runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
        spans = tuple((int(run[0]), int(run[-1]) + 1) for run in runs)
        yield Block(voices[start : start + BLOCK_SAMPLES].astype(np.float32), spans, BLOCK_SAMPLES)


def embed_block(block, rng):
    voices = block.samples[SLICE_SAMPLES // 2 :: SLICE_SAMPLES].astype(int)
    return VOICES[voices] + rng.normal(size=(len(voices), WIDTH))


def split_blocks(blocks):
    splitter, rng = SpeakerSplitter(SETTINGS, BLOCK_SAMPLES), np.random.default_rng(0)
    output = [
        pair for block in blocks for pair in splitter.push_block(block, embed_block(block, rng))
    ]
    return output + splitter.close()


def list_positions(blocks):
    return np.concatenate([np.arange(*run) for block in blocks for run in block.runs])


@pytest.mark.parametrize("voice_count", [2, 4, 7])
@pytest.mark.parametrize(("pause_samples", "min_purity"), [(5000, 0.97), (0, 0.9)])
def test_each_voice_gets_its_own_blocks(voice_count, pause_samples, min_purity):
    lengths = np.random.default_rng(1).integers(24_000, 56_000, 6 * voice_count)
    turns = [(index % voice_count, length) for index, length in enumerate(lengths)]
    output = split_blocks(generate_blocks(turns, pause_samples))
    counts = np.zeros((1 + max(speaker for speaker, _ in output), voice_count))
    for speaker, block in output:
        counts[speaker] += np.bincount(block.samples.astype(int), minlength=voice_count)
    assert sorted(counts.argmax(axis=1)) == list(range(voice_count))
    assert counts.max(axis=1).sum() / counts.sum() > min_purity


def test_turns_shorter_than_a_block_are_joined():
    output = split_blocks(generate_blocks([(0, 52_000), (1, 12_000)] * 8))
    joined = [block for speaker, block in output if speaker == 1]
    assert [len(block.runs) >= 3 and set(block.samples) == {1} for block in joined] == [True] * 3


def test_voice_too_short_for_a_verdict_is_scored_with_another_speaker():
    blocks = list(generate_blocks([(0, 48_000), (1, 16_000), (0, 32_000)]))
    output = split_blocks(blocks)
    assert {speaker for speaker, _ in output} == {0}
    assert set(list_positions(block for _, block in output)) == set(list_positions(blocks))


def test_distinct_voice_shorter_than_a_block_is_a_speaker():
    output = split_blocks(generate_blocks([(0, 64_000), (1, 24_000), (0, 8000)]))
    assert [set(block.samples) for speaker, block in output if speaker == 1] == [{1}]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 70_000)), max_size=20), st.booleans())
def test_speech_is_neither_lost_nor_counted_twice(turns, has_pauses):
    blocks = list(generate_blocks([*turns, (0, BLOCK_SAMPLES)], 5000 * has_pauses))
    output = split_blocks(blocks)
    speakers = {speaker for speaker, _ in output}
    assert speakers == set(range(len(speakers)))
    assert {len(block.samples) for _, block in output} == {BLOCK_SAMPLES}
    scored = np.unique(list_positions(block for _, block in output))
    assert np.isin(scored, list_positions(blocks)).all()
    assert sum(block.new_samples for _, block in output) == len(scored)
    # As in the gate, a remainder of under a quarter block is not worth a block of its own.
    assert len(blocks) * BLOCK_SAMPLES - len(scored) < len(speakers) * BLOCK_SAMPLES / 4


@pytest.mark.parametrize("sample_count", [30_000, 50_000, 61_000, 200_000, 300_000])
def test_one_speaker_keeps_the_gates_blocks(genuine, sample_count):
    blocks = [
        item.block for item in filter_by_type(segment_samples(genuine[:sample_count]), Speech)
    ]
    splitter, embeddings = SpeakerSplitter(SETTINGS, BLOCK_SAMPLES), np.tile(VOICES[0], (8, 1))
    output = [pair for block in blocks for pair in splitter.push_block(block, embeddings)]
    output += splitter.close()
    assert blocks
    for expected, (speaker, actual) in zip(blocks, output, strict=True):
        assert (speaker, actual.runs, actual.new_samples) == (
            0,
            expected.runs,
            expected.new_samples,
        )
        np.testing.assert_array_equal(actual.samples, expected.samples)


def test_memory_is_bounded_and_a_late_voice_is_still_separated():
    blocks = list(generate_blocks([(voice, 48_000) for voice in range(len(VOICES))]))
    splitter, rng = SpeakerSplitter(SETTINGS, BLOCK_SAMPLES), np.random.default_rng(0)
    tracemalloc.start()
    for block in blocks:
        last_output = splitter.push_block(block, embed_block(block, rng))
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < (MAX_TRACKS + 2) * 2 * BLOCK_SAMPLES * 4
    assert len(splitter.open_speakers) <= MAX_TRACKS
    speaker, block = last_output[-1]
    assert (speaker, set(block.samples)) == (len(VOICES) - 1, {len(VOICES) - 1})
