"""Measurement of int8 quantization error, and selection of the parts to keep in float."""

import logging
import re
from collections.abc import Collection, Sequence
from itertools import groupby

import numpy as np
from onnx import ModelProto

from snap_agent.errors import ConfigError
from snap_agent.model.runtime import Runtime
from snap_agent.units import Float32Array
from snap_exporter.backbones.encoder_graph import EncoderGraphBuilder
from snap_exporter.data.datasets import Clip
from snap_exporter.data.embeddings import read_clip_blocks
from snap_exporter.graph.head import Head, normalize_rows
from snap_exporter.parallel import map_clips

log = logging.getLogger(__name__)

MIN_CORRELATION = 0.996  # a margin over the documented 0.995 on other clips
TARGET_CORRELATION = 0.9975  # a further margin, because the head is then refitted
COMPARISON_CLIP_COUNT = 96
SENSITIVITY_CLIP_COUNT = 32  # each candidate part runs on these


class QuantizationCheck:
    def __init__(self, encoder_builder: EncoderGraphBuilder, clips: Sequence[Clip]) -> None:
        self._encoder_builder = encoder_builder
        recipe = encoder_builder.recipe
        indices = np.random.default_rng(0).permutation(len(clips))[:COMPARISON_CLIP_COUNT]
        gated = (read_clip_blocks(clips[index].path, recipe.block_samples) for index in indices)
        self._windows = [blocks[: recipe.window_blocks] for blocks in gated if blocks]
        self._float_z = self._embed_windows(encoder_builder.build_float_graph(), self._windows)

    def measure_correlation(self, head: Head, float_parts: Collection[str]) -> float:
        z = self._embed_windows(
            self._encoder_builder.build_quantized_graph(float_parts), self._windows
        )
        correlation = np.corrcoef(head.compute_logits(z), head.compute_logits(self._float_z))[0, 1]
        log.info("int8 against float: logit correlation %.4f", correlation)
        return float(correlation)

    def extend_float_parts(self, head: Head, float_parts: set[str], correlation: float) -> set[str]:
        """As `select_float_parts`, but raises ConfigError if no part is left to add."""
        if (selected_parts := self.select_float_parts(head, float_parts)) == float_parts:
            raise ConfigError(
                f"quantized and float logits have correlation {correlation:.4f} with every part "
                f"in float; expected at least {MIN_CORRELATION}. Check that the clips are not "
                "identical."
            )
        return selected_parts

    def select_float_parts(self, head: Head, float_parts: Collection[str]) -> set[str]:
        """Return `float_parts` plus the parts whose quantization adds the most logit noise."""
        parts = self._encoder_builder.parts()
        reference = head.compute_logits(self._float_z)
        quantized = sorted(set(parts) - set(float_parts), key=_get_part_group)
        noise = {}
        for name, members in groupby(quantized, _get_part_group):
            group = frozenset(members)
            graph = self._encoder_builder.build_quantized_graph(set(parts) - group)
            logits = head.compute_logits(
                self._embed_windows(graph, self._windows[:SENSITIVITY_CLIP_COUNT])
            )
            noise[group] = np.var(logits - reference[:SENSITIVITY_CLIP_COUNT]) / np.var(reference)
            log.info("%s in int8: noise is %.3f %% of the logit", name, 100 * noise[group])
        selected = set(float_parts)
        # Independent noise of relative variance v lowers the correlation by about v / 2.
        while noise:
            worst = max(noise, key=lambda group: noise[group])
            selected |= worst
            del noise[worst]
            if sum(noise.values()) / 2 < 1 - TARGET_CORRELATION:
                break
        return selected

    def _embed_windows(
        self, graph: ModelProto, windows: Sequence[list[Float32Array]]
    ) -> Float32Array:
        content = graph.SerializeToString()
        del graph  # before ONNX Runtime makes its own copies of the weights
        # On the CPU, because that is where activations are quantized too.
        runtime = Runtime(content, "cpu", threads=1)

        def encode(blocks: list[Float32Array]) -> Float32Array:
            return np.asarray(runtime.run({"blocks": np.stack(blocks)})[0].sum(axis=0))

        return normalize_rows(
            np.stack(list(map_clips(encode, windows, "comparing int8 with float")))
        )


def _get_part_group(part: str) -> str:
    """Group later blocks' parts by type. Early parts, where error originates, stay separate."""
    return re.sub(r"block(?!1\.)\d+", "later blocks", part)
