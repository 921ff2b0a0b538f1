"""Early exits in the graph: which blocks exit, and which nodes they skip."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from snap_agent.model.contract import Effort
from snap_agent.model.graph_cache import find_graph
from snap_agent.model.runtime import CPU, FLOAT16_ROUTE, INT8_ROUTE, open_session


def run_session(session, route, blocks, effort):
    inputs = {
        "blocks": blocks,
        "route": np.zeros(route, np.float32),
        "earlier": np.empty((0, session.get_outputs()[0].shape[1]), np.float32),
        "windows": np.arange(len(blocks))[:, None],
        "effort": np.array(effort, np.int64),
    }
    return session.run(["logits"], inputs)[0]


def test_blocks_exit_on_their_own_side_and_effort_does_not_change_logits(detector, starter, speech):
    windows = [[n] for n in range(len(speech))]
    minimal, with_signatures, full, with_synthetic_signatures = (
        detector.model.score_blocks(speech, [], windows, effort) for effort in Effort
    )
    has_exited, is_synthetic = minimal.logits != full.logits, np.arange(len(speech)) >= 4
    genuine_exits, synthetic_exits = has_exited & ~is_synthetic, has_exited & is_synthetic
    assert genuine_exits.any()
    assert synthetic_exits.any()
    assert minimal.logits[genuine_exits].max() < max(item.bar for item in starter.exits)
    assert minimal.logits[synthetic_exits].min() > min(
        item.upper_threshold for item in starter.exits
    )
    assert full.logits[genuine_exits].max() < 0
    assert full.logits[synthetic_exits].min() > starter.metadata.alerting_logit
    np.testing.assert_array_equal(minimal.logits, with_signatures.logits)
    np.testing.assert_array_equal(minimal.logits, with_synthetic_signatures.logits)
    np.testing.assert_array_equal(with_signatures.signatures, full.signatures)
    np.testing.assert_array_equal(with_synthetic_signatures.signatures[4:], full.signatures[4:])


def test_exited_block_skips_deeper_matmuls(detector, genuine, speech, tmp_path):
    def count_matmuls(blocks, effort):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        session = open_session(find_graph("starter"), CPU, INT8_ROUTE, 1, options)
        for block in blocks:
            run_session(session, INT8_ROUTE, block[None], effort)
        profile = json.loads(Path(session.end_profiling()).read_text())
        return sum(event["args"].get("op_name") == "MatMulIntegerToFloat" for event in profile)

    full_count = count_matmuls(speech[:1], Effort.SIGNATURES)
    genuine_blocks = genuine[:256_000].reshape(8, -1)
    for blocks, effort in (
        (genuine_blocks, Effort.MINIMAL),
        (genuine_blocks, Effort.SYNTHETIC_SIGNATURES),
        (speech[4:], Effort.MINIMAL),
    ):
        assert 0 < count_matmuls(blocks, effort) < 0.9 * len(blocks) * full_count


@pytest.mark.parametrize("route", [INT8_ROUTE, FLOAT16_ROUTE])
def test_exit_decision_is_per_block_within_batch(detector, speech, route):
    session, blocks = open_session(find_graph("starter"), CPU, route, 0), speech[:6]
    minimal, full = (
        run_session(session, route, blocks, effort) for effort in (Effort.MINIMAL, Effort.NO_EXITS)
    )
    assert 0 < (minimal != full).sum() < len(blocks)
    alone = [run_session(session, route, block[None], Effort.MINIMAL)[0] for block in blocks]
    np.testing.assert_allclose(minimal, alone, atol=0.3)  # a batch rounds differently
