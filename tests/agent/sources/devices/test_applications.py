"""The call boundaries and stream selection of `app:`, on a simulated clock and sound server."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

from helpers.support import create_call_registry, drain_queue, get_error_messages
from snap_agent import Gap, Skipped
from snap_agent.errors import ConfigError
from snap_agent.pipeline.items import Ended
from snap_agent.sources.devices import application_audio, applications
from snap_agent.sources.devices.application_audio import MAX_SKEW_SAMPLES, StreamMixer
from snap_agent.sources.devices.servers.pulse import identify_application
from snap_agent.sources.devices.servers.state import (
    LOOPBACK_RATE,
    Application,
    MicrophoneStream,
    OutputDevice,
    PlaybackStream,
    ServerState,
)
from snap_agent.sources.schemes import Inputs

STEP_S = 0.25
DESK, HEADSET = OutputDevice(0, "desk", "desk.monitor"), OutputDevice(1, "headset", "h.monitor")
PHONE, PLAYER = Application("Phone", "phone"), Application("Player", "player")
MICROPHONE = MicrophoneStream(PHONE, "10")
CALL, VIDEO = PlaybackStream(1, PHONE, "10", DESK), PlaybackStream(2, PLAYER, "20", DESK)


class SimulatedRecorder:
    """Ends when its stream moves or closes, as on PulseAudio."""

    def __init__(self, desktop, device, index):
        self.desktop, self.target = desktop, (index, device)
        self.has_ended = self.has_received_audio = False
        desktop.recorded_indices.add(index)

    def read_samples(self):
        targets = [(stream.index, stream.device) for stream in self.desktop.state.playback_streams]
        self.has_ended = self.target not in targets or self.desktop.level is None
        length = 0 if self.has_ended else int(STEP_S * LOOPBACK_RATE)
        samples = np.full((length, 1), self.desktop.level or 0, np.float32)
        if self.desktop.begins_in_silence and not self.has_received_audio:
            samples[: length // 2] = 0
        self.has_received_audio |= not self.has_ended
        return samples

    def close(self):
        self.desktop.recorded_indices.remove(self.target[0])


class SimulatedDesktop:
    def __init__(self, name):
        self.time_s, self.recorded_indices = 100.0, set()
        self.begins_in_silence = True
        self.context = create_call_registry().context
        self.capture = applications.ApplicationsCapture(self.context, name)

    def run_for(self, duration_s, streams=(), microphones=(), level=0.01):
        """`level` is the value of every sample, or None if recording fails."""
        self.state, self.level = ServerState((), tuple(streams), tuple(microphones)), level
        for _ in range(round(duration_s / STEP_S)):
            self.time_s += STEP_S
            self.capture.update_capture(self, self.state)

    def open_recorder(self, device, channels, latency_s, index):
        return SimulatedRecorder(self, device, index)

    def collect_calls(self):
        """Return the application of each call that has ended."""
        self.items = drain_queue(self.context.work_queue)
        return [item.origin.application for item in self.items if isinstance(item, Ended)]


@pytest.fixture
def create_desktop(monkeypatch):
    def create(name="app:auto"):
        desktop = SimulatedDesktop(name)
        clock = SimpleNamespace(monotonic=lambda: desktop.time_s)
        for module in applications, application_audio:
            monkeypatch.setattr(module, "time", clock)
        return desktop

    return create


def test_only_the_microphone_holder_is_recorded(create_desktop):
    desktop = create_desktop()
    desktop.run_for(3, [CALL, VIDEO])
    assert not desktop.recorded_indices
    desktop.run_for(1, [CALL, VIDEO], [MICROPHONE])
    assert desktop.recorded_indices == {CALL.index}
    desktop.run_for(2, [VIDEO, PlaybackStream(3, PHONE, "10", DESK)])
    assert not desktop.recorded_indices
    assert desktop.collect_calls() == ["Phone"]
    assert not any(isinstance(item, Gap) for item in desktop.items)


@pytest.mark.parametrize("roles", [("phone", ""), ("", "video")])
def test_role_excludes_a_video_of_the_same_application(create_desktop, roles):
    desktop = create_desktop()
    streams = [PlaybackStream(index, PHONE, "10", DESK, role) for index, role in enumerate(roles)]
    desktop.run_for(1, streams, [MICROPHONE])
    assert desktop.recorded_indices == {0}


@pytest.mark.parametrize(("binary", "expected_indices"), [("phone", {1}), ("sandboxed", set())])
def test_microphone_is_matched_by_process_and_binary(create_desktop, binary, expected_indices):
    desktop = create_desktop()
    desktop.run_for(1, [CALL], [MicrophoneStream(Application("Voice engine", binary), "10")])
    assert desktop.recorded_indices == expected_indices


@pytest.mark.parametrize(
    ("streams", "level", "expected_count"),
    [([CALL], 0.01, 1), ([CALL], 0, 2), ([], 0, 2)],
    ids=["muted", "playback stays open", "both streams closed"],
)
def test_closed_microphone_separates_calls_unless_audio_continues(
    create_desktop, streams, level, expected_count
):
    desktop = create_desktop()
    desktop.run_for(1, [CALL], [MICROPHONE])
    desktop.run_for(3, streams, level=level)
    desktop.run_for(1, [CALL], [MICROPHONE])
    desktop.run_for(2)
    assert desktop.collect_calls() == ["Phone"] * expected_count


def test_silent_playback_ends_the_call_only_without_the_microphone(create_desktop):
    desktop = create_desktop()
    duration_s = desktop.context.options.idle_s + 2
    desktop.run_for(1, [CALL], [MICROPHONE])
    desktop.run_for(duration_s, [CALL], [MICROPHONE], level=0)
    assert desktop.collect_calls() == []
    desktop.run_for(duration_s, [CALL], level=0)
    assert (desktop.collect_calls(), desktop.recorded_indices) == (["Phone"], set())


def test_move_and_pause_are_reported_within_one_call(create_desktop):
    desktop, moved_call = create_desktop(), PlaybackStream(1, PHONE, "10", HEADSET)
    desktop.run_for(1.25, [CALL], [MICROPHONE])
    desktop.run_for(2, [moved_call], [MICROPHONE])
    desktop.context.paused.set()
    desktop.run_for(3, [moved_call], [MICROPHONE])
    assert not desktop.recorded_indices
    desktop.context.paused.clear()
    desktop.run_for(1, [moved_call], [MICROPHONE])
    desktop.run_for(2)
    assert desktop.collect_calls() == ["Phone"]
    intervals = [item for item in desktop.items if isinstance(item, Gap | Skipped)]
    assert [(item.reason, item.start_s, item.end_s) for item in intervals] == [
        ("device lost", 1, 1.25),
        ("paused", 3, 6.25),
    ]


@pytest.mark.parametrize(
    ("lead_s", "begins_in_silence", "expected_spans"),
    [(0.5, False, [(0, 0.5)]), (0.5, True, []), (0, False, [(0, 0.06)]), (5, False, [(0, 0.06)])],
    ids=["late microphone", "begins in silence", "no measurable delay", "played before the call"],
)
def test_audio_played_before_the_recording_is_a_gap(
    create_desktop, lead_s, begins_in_silence, expected_spans
):
    desktop = create_desktop()
    desktop.begins_in_silence = begins_in_silence
    desktop.run_for(lead_s, [CALL])
    desktop.run_for(2, [CALL], [MICROPHONE])
    desktop.run_for(2)
    assert desktop.collect_calls() == ["Phone"]
    gaps = [item for item in desktop.items if isinstance(item, Gap)]
    assert [(gap.start_s, gap.end_s) for gap in gaps] == expected_spans
    assert all(gap.reason == "late start" for gap in gaps)


def test_refused_recording_is_reported_once_and_retried(create_desktop):
    desktop = create_desktop()
    desktop.run_for(5, [CALL], [MICROPHONE], level=None)
    assert desktop.capture.is_failing
    desktop.run_for(3, [CALL], [MICROPHONE])
    assert not desktop.capture.is_failing
    desktop.run_for(2)
    assert desktop.collect_calls() == ["Phone"]
    assert get_error_messages(desktop.items) == [
        "the sound server refuses to record Phone (retrying until it is back)"
    ]


def test_named_application_needs_no_microphone(create_desktop):
    desktop = create_desktop("app:play")
    desktop.run_for(1, [CALL, VIDEO], [MICROPHONE])
    desktop.run_for(2)
    assert desktop.collect_calls() == ["Player"]


@pytest.mark.parametrize("seed", range(5))
def test_mix_does_not_depend_on_chunk_lengths(seed):
    generator, mixer = np.random.default_rng(seed), StreamMixer()
    signals = generator.normal(size=(3, MAX_SKEW_SAMPLES, 1)).astype(np.float32)
    chunks = [np.split(row, np.sort(generator.integers(len(row), size=9))) for row in signals]
    parts = [mixer.mix_chunks(dict(enumerate(step))) for step in zip(*chunks, strict=True)]
    np.testing.assert_allclose(np.concatenate(parts), signals.sum(axis=0), atol=1e-5)


def test_stalled_stream_does_not_block_the_mix():
    mixer, samples = StreamMixer(), np.ones((MAX_SKEW_SAMPLES + 100, 1), np.float32)
    assert len(mixer.mix_chunks({0: samples, 1: samples[:0]})) == 100
    assert len(mixer.mix_chunks({})) == MAX_SKEW_SAMPLES


@pytest.mark.parametrize(
    ("name", "expected_name"),
    [
        ("ALSA plug-in [baresip]", "baresip"),
        ("Google Chrome input", "Google Chrome"),
        ("WEBRTC VoiceEngine", "program"),
        ("Телефон", "Телефон"),
    ],
)
def test_application_name_is_normalized(name, expected_name):
    properties = {"application.name": name, "application.process.binary": "program"}
    assert identify_application(properties).name == expected_name


@pytest.mark.parametrize(
    ("platform", "name", "expected_message"),
    [
        ("darwin", "app:auto", "mic:BlackHole"),
        ("win32", "app:zoom", "needs Windows 11, but the build is 19045. Use loopback"),
        ("linux", "app:", "app:NAME or app:auto"),
    ],
)
def test_unusable_input_is_rejected(monkeypatch, platform, name, expected_message):
    options = create_call_registry().context.options
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(sys, "getwindowsversion", lambda: SimpleNamespace(build=19045), False)
    with pytest.raises(ConfigError, match=expected_message):
        Inputs([name], options)
