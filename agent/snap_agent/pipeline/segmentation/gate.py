"""The speech gate: one channel in, equal blocks of its speech out."""

from itertools import accumulate

import numpy as np
from onnxruntime import InferenceSession

from snap_agent.audio.leading_silence import SILENCE_THRESHOLD, LeadingSilenceTrimmer
from snap_agent.dsp.hum import HumCanceller
from snap_agent.model.vad_graph import FRAME_SAMPLES
from snap_agent.pipeline.items import Block
from snap_agent.pipeline.segmentation.vad import SileroVad
from snap_agent.units import SAMPLE_RATE, Float32Array, Span, seconds_to_samples

# Silero's default hysteresis thresholds.
ONSET_THRESHOLD, OFFSET_THRESHOLD = 0.5, 0.35
# Clicks, tones and music trigger Silero for only a few frames; words last longer.
MIN_RUN_FRAMES = 6
# The VAD input is gain-normalized, so that gating is independent of the recording level.
AGC_TARGET_PEAK = 0.5
PEAK_DECAY = 0.5 ** (FRAME_SAMPLES / SAMPLE_RATE / 2.0)  # halves in 2 s
# Four 16-bit quantization steps. Below this, amplified codec noise could be classified as speech.
MIN_PEAK = 2**-13
MIN_TAIL_FRACTION = 0.25
MIN_SPEECH_SAMPLES = seconds_to_samples(1.25)
MAX_BATCH_FRAMES = 256  # bounds the VAD's memory


def contains_speech(vad_session: InferenceSession, samples: Float32Array) -> bool:
    """Return whether any frame of the excerpt `samples` may be speech."""
    frames = samples[len(samples) % FRAME_SAMPLES :].reshape(-1, FRAME_SAMPLES)
    gain = np.float32(AGC_TARGET_PEAK) / (np.abs(samples).max() + MIN_PEAK)
    return bool(SileroVad(vad_session).predict_speech(frames * gain).max() >= OFFSET_THRESHOLD)


class SpeechGate:
    """Splits speech into fixed-length blocks. The output is independent of input chunking."""

    def __init__(self, block_samples: int, vad: SileroVad, position: int = 0) -> None:
        self.speech_samples = 0
        self._block_samples = block_samples
        self._position = position  # of the first sample in `_unframed`
        self._unframed: Float32Array = np.empty(0, np.float32)
        self._silence_trimmer = LeadingSilenceTrimmer()
        self._hum_canceller = HumCanceller()
        self._peak = 0.0
        self._run_frames = self._pending_frames = 0  # pending: in a run shorter than MIN_RUN_FRAMES
        # The previous block's frames stay in front of the unused speech, to complete a tail.
        self._frames: list[Float32Array] = []
        self._frame_starts: list[int] = []
        self._used_samples = 0  # of `_frames`
        self._vad = vad

    def push(self, samples: Float32Array) -> list[Block]:
        silent_count, samples = self._silence_trimmer.trim_silence(samples)
        self._position += silent_count
        samples = np.concatenate([self._unframed, samples])
        framed = len(samples) - len(samples) % FRAME_SAMPLES
        frames, self._unframed = samples[:framed].reshape(-1, FRAME_SAMPLES), samples[framed:]
        frames = self._hum_canceller.cancel_hum(frames, self._position)
        blocks = []
        for first in range(0, len(frames), MAX_BATCH_FRAMES):
            self._buffer_speech(frames[first : first + MAX_BATCH_FRAMES])
            while self._unused_samples >= self._block_samples:
                consumed_count, self._used_samples = divmod(self._used_samples, FRAME_SAMPLES)
                del self._frames[:consumed_count], self._frame_starts[:consumed_count]
                self._used_samples += self._block_samples
                blocks.append(self._build_block(self._used_samples, self._block_samples))
        return blocks

    def skip_samples(self, samples: int, ends_speech: bool = False) -> None:
        """Advance the stream position past audio that was lost or excluded."""
        if ends_speech:
            self._end_run()
        self._position += len(self._unframed) + samples
        self._unframed = self._unframed[:0]

    def close(self) -> list[Block]:
        """A leftover of a quarter block or more gets a last block, overlapping the previous.

        Speech that never filled a block is repeated to fill one.
        """
        leftover = self._unused_samples
        min_samples = (
            MIN_TAIL_FRACTION * self._block_samples if self._used_samples else MIN_SPEECH_SAMPLES
        )
        if leftover < min_samples:
            return []
        return [self._build_block(self._used_samples + leftover, leftover)]

    @property
    def samples_until_block(self) -> int:
        """A lower bound on the number of samples needed to complete the next block."""
        pending = self._pending_frames * FRAME_SAMPLES + len(self._unframed)
        return self._block_samples - self._unused_samples - pending

    @property
    def _unused_samples(self) -> int:
        return (len(self._frames) - self._pending_frames) * FRAME_SAMPLES - self._used_samples

    def _buffer_speech(self, frames: Float32Array) -> None:
        for frame, p_speech in zip(frames, self._predict_speech(frames), strict=True):
            if p_speech >= (OFFSET_THRESHOLD if self._run_frames else ONSET_THRESHOLD):
                self._frames.append(frame)
                self._frame_starts.append(self._position)
                self._run_frames += 1
                self._pending_frames += 1
                if self._run_frames >= MIN_RUN_FRAMES:
                    self.speech_samples += self._pending_frames * FRAME_SAMPLES
                    self._pending_frames = 0
            elif self._run_frames:
                self._end_run()
            self._position += FRAME_SAMPLES

    def _end_run(self) -> None:
        confirmed_count = len(self._frames) - self._pending_frames
        del self._frames[confirmed_count:], self._frame_starts[confirmed_count:]
        self._run_frames = self._pending_frames = 0

    def _predict_speech(self, frames: Float32Array) -> list[float]:
        centred = frames - frames.mean(axis=1, keepdims=True)
        peaks = np.abs(centred).max(axis=1)
        envelope = accumulate(
            peaks.tolist(), lambda a, b: max(a * PEAK_DECAY, b), initial=self._peak
        )
        levels = np.array(list(envelope))[1:]
        self._peak = float(levels[-1])
        p_speech, is_audible = np.zeros(len(frames)), peaks > SILENCE_THRESHOLD
        if is_audible.any():
            gains = (AGC_TARGET_PEAK / levels[is_audible, None]).astype(np.float32)
            p_speech[is_audible] = self._vad.predict_speech(centred[is_audible] * gains)
        return list((p_speech * (levels > MIN_PEAK)).tolist())

    def _build_block(self, end: int, new_samples: int) -> Block:
        start = max(0, end - self._block_samples)
        runs: list[Span] = []
        first, last = start // FRAME_SAMPLES, (end - 1) // FRAME_SAMPLES
        for index in range(first, last + 1):
            shift = self._frame_starts[index] - index * FRAME_SAMPLES
            run_start = shift + max(start, index * FRAME_SAMPLES)
            if runs and runs[-1][1] == run_start:
                run_start = runs.pop()[0]
            runs.append((run_start, shift + min(end, (index + 1) * FRAME_SAMPLES)))
        speech = np.concatenate(self._frames[first : last + 1])[start % FRAME_SAMPLES :]
        return Block(
            np.resize(speech[: end - start], self._block_samples), tuple(runs), new_samples
        )
