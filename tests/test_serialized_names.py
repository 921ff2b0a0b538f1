"""Pins the Python names that end up in users' files, so that a rename cannot change a format.

The expected values are those of release 0.5.0. A format may gain names, but must keep these.
"""

import dataclasses
import json
from typing import get_args

import msgspec
import pytest
from safetensors import safe_open

from snap_agent import Origin, RawFormat, events, to_json
from snap_agent.app.config.settings import Settings
from snap_agent.history.audio.recording import StreamTrace
from snap_agent.history.model_selection import DetectorOptions
from snap_agent.history.result_cache import ReportedAlert, ScanRecord
from snap_agent.history.summary_rows import PARTY_KEY_FIELDS
from snap_agent.model import contract
from snap_agent.model.catalog import find_model_directory
from snap_agent.pipeline.segmentation.segmenter import Selection
from snap_exporter.artifacts.model_directory import FittedModel, HeadMetadata
from snap_exporter.audit import evidence, speakers
from snap_exporter.recipe import Encoder, Recipe

ORIGIN_KEYS = "input stream call_id channel track caller callee began"
WINDOW_KEYS = f"{ORIGIN_KEYS} start_s end_s p_synthetic"
SUMMARY_KEYS = (
    f"{ORIGIN_KEYS} verdict p_synthetic audio_s speech_s alerts scored_s spans review "
    "first_alert_s sha256 lost_packets"
)
EVENT_KEYS = {
    "ready": "schema model provider threshold model_sha256 version",
    "start": f"{ORIGIN_KEYS} codec sample_rate sha256",
    "score": WINDOW_KEYS,
    "alert": f"{WINDOW_KEYS} generator",
    "clear": WINDOW_KEYS,
    "gap": f"{ORIGIN_KEYS} start_s end_s reason",
    "skipped": f"{ORIGIN_KEYS} start_s end_s reason prompt",
    "error": "input message",
    "summary": SUMMARY_KEYS,
    "recalled": SUMMARY_KEYS,
    "heartbeat": "streams provider paused",
    "paused": "",
    "resumed": "",
    "dropped": "count",
}
STORED_KEYS = {
    # config.yaml
    Settings: (
        "format_version inputs model threshold false_alarm_rate provider threads references ignore "
        "channel start end raw_format raw_rate raw_channels follow idle_s max_streams allow token "
        "json heartbeat_s log_file log_max_mb log_backups notify hook hook_timeout_s csv report "
        "report_audio history history_days fail_on_alert keep_audio audio_days audio_max_mb"
    ),
    # recipe.yaml
    Recipe: (
        "format_version encoders pooling lowpass_hz block_s window_blocks float_parts exits views "
        "skip emphasis same_source nulled regularisation false_alarm_rate memory opening_logit "
        "long_call_margin"
    ),
    Encoder: "backbone layers neurons revision sha256 spectrogram",
    # The metadata of model.onnx and head.safetensors
    contract.Contract: (
        "format_version name sample_rate logit_of block_samples window_blocks pooled_width "
        "threshold policy error_rates trade_off tracing has_exits provenance"
    ),
    HeadMetadata: (
        "format_version name float_parts threshold policy error_rates trade_off tracing fingerprint"
    ),
    contract.PolicySettings: (
        "memory opening_logit gain offset clear_margin long_call_margin min_blocks review_margin"
    ),
    contract.ErrorRates: "false_alarms misses eer",
    contract.BandRates: "false_alarms caught",
    contract.OperatingPoint: "false_alarm_rate threshold bands",
    contract.TradeOff: "points method",
    contract.JudgementRates: "wrong_when_same wrong_when_different unsure",
    contract.Tracing: "method different_below same_above eer rates generators named_above",
    # The history
    ScanRecord: "sha256 size read_as summary_ids errors alerts checkpoint",
    ReportedAlert: "key start_s end_s checkpoint",
    StreamTrace: "codec sample_rate jumps scores gaps skipped alerts",
    DetectorOptions: "model threshold false_alarm_rate ignore",
    # audit.json
    evidence.Finding: (
        "subject gated source group kind labels e effective_rank e_per_rank chance_e "
        "chance_e_per_rank above_chance"
    ),
    speakers.Separation: "before after chance",
    speakers.Point: "count eer",
    speakers.Diagnostics: (
        "scree nulled nulled_share class_silhouette speaker_silhouette speaker_probe "
        "probed_speakers eer_by_nulled eer_by_speakers"
    ),
}
TENSOR_NAMES = (
    "subspace weights bias centre scale directions variances projection offset peaks means slopes "
    "mixtures"
)
EXIT_TENSOR_NAMES = "weights bias bar typical slope"


def list_field_names(record_type):
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    return [field.encode_name for field in msgspec.structs.fields(record_type)]


@pytest.mark.parametrize("name", EVENT_KEYS)
def test_event_json_keeps_its_name_and_keys(name):
    event_type = getattr(events, name.capitalize())
    values = dict.fromkeys(list_field_names(event_type), "value")
    if "origin" in values:
        values["origin"] = Origin(*ORIGIN_KEYS.split())
    actual = json.loads(to_json(event_type(**values)))
    assert actual["event"] == name
    assert {"time", *EVENT_KEYS[name].split()} <= actual.keys()


def test_verdicts_keep_their_values():
    expected = {"synthetic", "not_detected", "too_little_speech", "incomplete"}
    assert expected <= set(get_args(events.Verdict))


@pytest.mark.parametrize("record_type", STORED_KEYS, ids=lambda record_type: record_type.__name__)
def test_stored_record_keeps_its_keys(record_type):
    assert set(STORED_KEYS[record_type].split()) <= set(list_field_names(record_type))


@pytest.mark.parametrize(
    ("record_type", "expected"),
    [
        (Selection, "channels start_s end_s"),
        (RawFormat, "encoding sample_rate channels"),
    ],
)
def test_history_key_keeps_its_field_order(record_type, expected):
    """The history's keys are built with `astuple`, so even an added field would change them."""
    assert list_field_names(record_type) == expected.split()


def test_origin_keeps_its_field_order_and_history_key():
    expected = ORIGIN_KEYS.split()
    assert list_field_names(Origin)[: len(expected)] == expected
    assert list(PARTY_KEY_FIELDS) == expected[2:]


def test_raw_format_keeps_the_repr_that_the_history_stores():
    expected = "RawFormat(encoding='mulaw', sample_rate=8000, channels=1)"
    assert repr(RawFormat("mulaw", 8000)) == expected


def test_saved_head_keeps_its_tensor_names(tmp_path):
    model = FittedModel.load(find_model_directory("starter"))
    model.save(tmp_path)
    exit_names = [
        f"exit{layer}.{name}" for layer in model.recipe.exits for name in EXIT_TENSOR_NAMES.split()
    ]
    assert exit_names
    with safe_open(tmp_path / "head.safetensors", framework="numpy") as head:
        assert {*TENSOR_NAMES.split(), *exit_names} <= set(head.keys())
        assert "snap" in head.metadata()


def test_effort_keeps_the_values_that_built_graphs_compare_with():
    assert [effort.value for effort in contract.Effort][:3] == [0, 1, 2]
    assert (contract.Effort.SIGNATURES, contract.Effort.NO_EXITS) == (1, 2)


def test_party_key_keeps_its_field_order():
    assert ["input", "stream", *PARTY_KEY_FIELDS] == ORIGIN_KEYS.split()
