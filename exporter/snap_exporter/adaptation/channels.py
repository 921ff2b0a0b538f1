"""Embeds and scores the channels of the recordings that a model is adapted on."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from snap_agent.pipeline.items import Block, collect_blocks
from snap_agent.pipeline.scoring.policy import compute_logit, compute_peak_logit
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.pipeline.speakers.splitter import SpeakerSplitter
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader
from snap_agent.units import SAMPLE_RATE, Float32Array
from snap_exporter.artifacts.model_directory import FittedModel
from snap_exporter.data.augmentation.presets import ADAPTATION_AUGMENTATIONS
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import Embedder
from snap_exporter.graph.head import pool_disjoint_windows, pool_sliding_windows
from snap_exporter.graph.speakers import embed_slices
from snap_exporter.parallel import map_clips

log = logging.getLogger(__name__)

MISLABEL_MARGIN_LOGIT = 1.5  # the median window's evidence minus the threshold
MAX_CLIP_S = 30  # a longer recording is treated as a call, in which the victim may speak too
MAX_AUGMENTED_S = 300  # total duration of the augmented copies of synthetic speech


@dataclass(frozen=True)
class EmbeddedChannel:
    """One speaker in one channel of a recording."""

    clip: Clip
    pooled: Float32Array  # [blocks, width]
    is_augmented: bool = False
    exit_taps: Float32Array | None = None  # [blocks, exits * tap width]


def embed_clips(
    fitted: FittedModel, clips: Sequence[Clip], embedder: Embedder, factory: SegmenterFactory
) -> list[EmbeddedChannel]:
    """Return every speaker of a genuine clip, and the highest-scoring one of a synthetic clip.

    A synthetic clip of up to MAX_CLIP_S also gets augmented copies, because the next call from its
    generator may use another codec. Raises InputError if a clip is unreadable.
    """
    block_budget = MAX_AUGMENTED_S * SAMPLE_RATE // factory.block_samples
    synthetic_count = max(1, sum(clip.is_synthetic for clip in clips))
    blocks_per_copy = block_budget // len(ADAPTATION_AUGMENTATIONS) // synthetic_count

    def embed_channel(
        clip: Clip, blocks: Sequence[Float32Array], is_augmented: bool = False
    ) -> EmbeddedChannel:
        """`embedder` outputs the early exits' taps, if it has any, before the head's."""
        exit_taps, pooled = np.hsplit(embedder.encode_blocks(blocks), [-len(fitted.head.weights)])
        return EmbeddedChannel(clip, pooled, is_augmented, exit_taps)

    def embed_clip(clip: Clip) -> list[EmbeddedChannel]:
        items = segment_paths([str(clip.path)], FileReader(factory))
        blocks = [
            speech
            for channel_blocks in collect_blocks(items).values()
            for speech in split_speakers(fitted, channel_blocks)
        ]
        channels = [embed_channel(clip, speech) for speech in blocks]
        if not (clip.is_synthetic and channels):
            return channels
        index = np.argmax([_compute_window_logits(fitted, channel).mean() for channel in channels])
        if not blocks_per_copy or _is_call(fitted, channels[index]):
            return [channels[index]]
        augmented_channels = (
            embed_channel(clip, augmented_blocks, is_augmented=True)
            for augmented_blocks in augment_blocks(blocks[index][:blocks_per_copy])
        )
        return [channels[index], *augmented_channels]

    channels_by_clip = list(map_clips(embed_clip, clips, "embedding"))
    if skipped_count := sum(not channels for channels in channels_by_clip):
        log.info("%d recording(s) have too little speech, and are skipped", skipped_count)
    return [channel for channels in channels_by_clip for channel in channels]


def split_speakers(fitted: FittedModel, blocks: Sequence[Block]) -> list[list[Float32Array]]:
    """Return the blocks that the agent would score for each speaker of one channel."""
    samples = [block.samples for block in blocks]
    if not (fitted.speakers and fitted.metadata.speakers):
        return [samples]
    splitter = SpeakerSplitter(fitted.metadata.speakers, fitted.recipe.block_samples)
    completed = map(splitter.push_block, blocks, embed_slices(fitted.speakers, np.stack(samples)))
    speech: dict[int, list[Float32Array]] = {}
    for speaker, block in [*chain.from_iterable(completed), *splitter.close()]:
        speech.setdefault(speaker, []).append(block.samples)
    return list(speech.values())


def augment_blocks(blocks: Sequence[Float32Array]) -> Iterator[list[Float32Array]]:
    """Yield a copy of `blocks` per augmentation, with a random seed derived from the samples."""
    speech = np.concatenate(blocks)
    rng = np.random.default_rng(list(hashlib.sha256(speech.data).digest()))
    for augment in ADAPTATION_AUGMENTATIONS:
        yield list(np.resize(augment(speech, rng), len(speech)).reshape(len(blocks), -1))


def select_training_windows(fitted: FittedModel, channel: EmbeddedChannel) -> Float32Array:
    """Return disjoint windows, [windows, width]; of a synthetic call, the higher-scoring half."""
    windows = pool_disjoint_windows(channel.pooled, fitted.recipe.window_blocks)
    if channel.clip.is_synthetic and _is_call(fitted, channel):
        logits = fitted.head.compute_logits(windows)
        return np.asarray(windows[logits >= np.median(logits)])
    return windows


def is_alerting(fitted: FittedModel, channel: EmbeddedChannel) -> bool:
    """Return whether the peak evidence of `channel` exceeds the threshold of `fitted`."""
    peak_logit = compute_peak_logit(_compute_window_logits(fitted, channel), fitted.metadata.policy)
    return peak_logit > compute_logit(fitted.metadata.threshold)


def is_suspected_mislabel(fitted: FittedModel, channel: EmbeddedChannel) -> bool:
    """Return whether `channel` is labelled genuine, but alerts or has very high window scores.

    The second condition covers clips that are too short for the evidence to reach the threshold.
    """
    if channel.clip.is_synthetic:
        return False
    # In a call, the clone may account for only half of the windows.
    quantile = 0.75 if _is_call(fitted, channel) else 0.5
    logit = np.quantile(_compute_window_logits(fitted, channel), quantile)
    policy = fitted.metadata.policy
    margin = policy.gain * logit + policy.offset - compute_logit(fitted.metadata.threshold)
    return bool(margin > MISLABEL_MARGIN_LOGIT) or is_alerting(fitted, channel)


def _is_call(fitted: FittedModel, channel: EmbeddedChannel) -> bool:
    return len(channel.pooled) * fitted.recipe.block_s > MAX_CLIP_S


def _compute_window_logits(fitted: FittedModel, channel: EmbeddedChannel) -> Float32Array:
    windows = pool_sliding_windows(channel.pooled, fitted.recipe.window_blocks)
    return fitted.head.compute_logits(windows)
