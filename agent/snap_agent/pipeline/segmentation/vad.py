"""Silero VAD. All streams share one session."""

import numpy as np
from onnxruntime import InferenceSession

from snap_agent.model.vad_graph import CONTEXT_SAMPLES, STATE_SHAPE
from snap_agent.units import Float32Array


class SileroVad:
    """The recurrent state of one stream. `session` is stateless, and can be shared."""

    def __init__(self, session: InferenceSession) -> None:
        self._session = session
        self._context: Float32Array = np.zeros(CONTEXT_SAMPLES, np.float32)
        self._h = self._c = np.zeros(STATE_SHAPE, np.float32)

    def predict_speech(self, frames: Float32Array) -> Float32Array:
        """Return the speech probability of each row of `frames` ([frames, FRAME_SAMPLES])."""
        inputs_with_context = np.empty((len(frames), CONTEXT_SAMPLES + frames.shape[1]), np.float32)
        inputs_with_context[:, CONTEXT_SAMPLES:] = frames
        inputs_with_context[0, :CONTEXT_SAMPLES] = self._context
        inputs_with_context[1:, :CONTEXT_SAMPLES] = frames[:-1, -CONTEXT_SAMPLES:]
        self._context = inputs_with_context[-1, -CONTEXT_SAMPLES:].copy()
        inputs = {"frames": inputs_with_context, "h0": self._h, "c0": self._c}
        p_speech, self._h, self._c = self._session.run(["p_speech", "h", "c"], inputs)
        return np.ravel(p_speech)
