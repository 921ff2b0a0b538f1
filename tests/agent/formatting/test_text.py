"""Findings as sentences."""

from dataclasses import replace

import pytest

from helpers.events import ORIGIN, build_summary
from snap_agent import Alert
from snap_agent.formatting import text

CHANNEL_1 = ORIGIN.select_channel(1)


@pytest.mark.parametrize(
    ("summary", "expected"),
    [
        (build_summary(0.1), "Nothing synthetic was detected in the voice."),
        (build_summary(0.99), "A voice sounds synthetic from 0:00 to 0:04 and 0:12 to 0:16."),
        (build_summary(0.99, spans=(), speakers=()), "A voice sounds synthetic."),
        (build_summary(0.1, 0.2), "Nothing synthetic was detected in the 2 speakers."),
        (build_summary(0.1, 0.2, verdict="incomplete"), "The call was not heard in full."),
        (
            build_summary(0.1, 0.99, 0.2),
            "Speaker 2 of 3 sounds synthetic from 0:04 to 0:08 and 0:16 to 0:20.",
        ),
        (
            build_summary(0.95, 0.1, 0.99, origin=CHANNEL_1, spans=()),
            "Speakers 1 and 3 of 3 in channel 1 sound synthetic.",
        ),
        (
            build_summary(0.1, 0.7, review=True),
            "Speaker 2 of 2 came close to an alert, and is worth a listen from 0:04 to 0:08 and "
            "0:16 to 0:20.",
        ),
        (
            build_summary(0.7, review=True, review_span=(12, 16)),
            "The voice came close to an alert, and is worth a listen from 0:12 to 0:16.",
        ),
    ],
)
def test_summary_sentence(summary, expected):
    assert text.format_summary(summary) == expected


def test_speaker_number_never_exceeds_the_count():
    summary = build_summary(0.1, 0.2, 0.99, spans=())
    summary = replace(summary, speakers=summary.speakers[::2])
    assert text.format_summary(summary) == "Speaker 3 sounds synthetic."


@pytest.mark.parametrize(
    ("recall", "expected"),
    [(None, None), (0.5, None), (0.499, "about 49 %"), (0.31, "about 31 %"), (0.0, "about 0 %")],
)
def test_recall_is_stated_only_below_one_half(recall, expected):
    summary = build_summary(0.1, expected_recall=recall)
    sentence = text.format_summary(summary)
    assert text.has_details(summary) == ("too rough to judge" in sentence) == bool(expected)
    assert expected is None or expected in sentence


def test_alert_label_names_the_speaker_only_if_there_are_several():
    alert = Alert(ORIGIN, 0, 4, 0.99, "flite")
    assert text.format_alert_label(alert) == "call.wav (most like flite)"
    assert text.format_alert_label(alert, True) == "call.wav, speaker 1 (most like flite)"
    assert text.format_alert_label(Alert(ORIGIN, 0, 4, 0.99, speaker=1)) == "call.wav, speaker 2"
