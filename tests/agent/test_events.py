"""Stream ids, and the speaker fields in the JSON and in stored summaries."""

import json
from dataclasses import astuple, replace

import pytest

from helpers.events import ORIGIN, build_summary
from snap_agent import Alert, Gap, GapReason, Origin, to_json
from snap_agent.history.database import parse_summary


def test_channel_keeps_its_suffix_when_renumbered():
    channel = Origin("a.wav", "11").select_channel(1)
    assert (channel.stream, channel.base_stream, channel.channel) == ("11.1", "11", 1)
    assert channel.replace_base_stream("3") == Origin("a.wav", "3.1", channel=1)
    assert Origin("a.wav", "11").replace_base_stream("3").stream == "3"


def test_gap_reason_is_serialized_as_its_value():
    gap = Gap(ORIGIN, 0, 1, GapReason.PACKET_LOSS)
    assert json.loads(to_json(gap))["reason"] == gap.reason == "packet loss"


def test_generator_is_still_the_fifth_argument_of_alert():
    fields = json.loads(to_json(Alert(ORIGIN, 0, 4, 0.99, "flite")))
    assert (fields["generator"], fields["speaker"]) == ("flite", 0)


@pytest.mark.parametrize(
    "summary",
    [
        build_summary(0.1, 0.99),
        build_summary(0.7, review=True, review_span=(0, 4), expected_recall=0.4),
    ],
)
def test_summary_round_trips_through_json(summary):
    assert astuple(parse_summary(to_json(summary))) == astuple(summary)


def test_summary_stored_without_speakers_is_parsed():
    summary = parse_summary(
        '{"event": "summary", "time": "2027-01-01T00:00:00.000Z", "input": "a.wav", "stream": "1",'
        ' "verdict": "not_detected", "p_synthetic": 0.1, "audio_s": 9.0, "speech_s": 8.0,'
        ' "alerts": 0, "scored_s": 8.0, "spans": [], "review": false, "first_alert_s": null}'
    )
    assert (summary.speakers, summary.review_span, summary.expected_recall) == ((), None, None)


def test_descriptive_fields_are_serialized_but_do_not_identify_a_stream():
    fields = {"application": "Zoom", "device": "Headset", "metadata": {"queue": "cards"}}
    origin = replace(ORIGIN, **fields)
    assert {ORIGIN: "state"}[origin] == "state"
    line = to_json(replace(build_summary(0.1), origin=origin.select_channel(1)))
    assert json.loads(line).items() >= fields.items()
    assert parse_summary(line).origin.metadata == {"queue": "cards"}
    assert not json.loads(to_json(build_summary(0.1))).keys() & fields.keys()
