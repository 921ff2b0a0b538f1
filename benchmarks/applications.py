"""`app:auto` on each sound server: idle CPU usage, and audio lost at a call's start and a move."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from scipy.signal import correlate

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers.live import InProcessAgent
from helpers.sound_servers import (
    SERVER_TYPES,
    hold_microphone,
    isolate_sound_environment,
    list_indices,
    play_audio,
    run_desktop_server,
    run_pactl,
)
from helpers.support import Daemon, write_wav

RATE, CALL_S, FRAME_SAMPLES = 16_000, 4, 320
NOISE = np.random.default_rng(0).normal(0, 0.05, CALL_S * RATE)


def find_received_frames(audio):
    """Return the indices of the frames of NOISE that occur in `audio`."""
    frames = NOISE.reshape(-1, FRAME_SAMPLES)
    return np.flatnonzero([correlate(audio, frame).max() > 0.5 * frame @ frame for frame in frames])


def measure_idle_cpu():
    with Daemon("--model", arguments.model, "--input", "app:auto") as agent:
        process = psutil.Process(agent.process.pid)
        time.sleep(1)
        process.cpu_percent()
        time.sleep(arguments.idle_s)
        print(f"  idle: {process.cpu_percent():.2f} % of a core")


def measure_call(agent, wav, should_move):
    count = len(agent.get_events("summary")) + 1
    with hold_microphone("Phone"), play_audio("Phone", wav) as player:
        if should_move:
            time.sleep(CALL_S / 2)
            run_pactl("move-sink-input", *list_indices("sink-inputs"), "desk")
        player.wait()
    stream = agent.wait_for("summary", count)[-1]["stream"]
    indices, frame_s = find_received_frames(agent.get_audio(stream)), FRAME_SAMPLES / RATE
    start_s, end_s = indices[0] * frame_s, (indices[-1] + 1) * frame_s
    within_s = end_s - start_s - len(indices) * frame_s
    gaps = [
        f"{gap['reason']} {gap['end_s'] - gap['start_s']:.2f}"
        for gap in agent.get_events("gap")
        if gap["stream"] == stream
    ]
    print(
        f"  moved={should_move}: lost {start_s:.2f} s at the start, "
        f"{within_s:.2f} s within, {CALL_S - end_s:.2f} s at the end; "
        f"gaps {gaps}"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="starter")
parser.add_argument("--idle-s", type=float, default=30)
parser.add_argument("--calls", type=int, default=4, help="with a move, and as many without")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as output_directory, pytest.MonkeyPatch.context() as patch:
    patch.setenv("XDG_RUNTIME_DIR", output_directory)
    noise_wav = write_wav(Path(output_directory, "noise.wav"), NOISE)
    for name in SERVER_TYPES:
        with isolate_sound_environment(patch) as directory, run_desktop_server(name, directory):
            print(name)
            measure_idle_cpu()
            with InProcessAgent(arguments.model, "app:auto") as agent:
                for should_move in [False, True] * arguments.calls:
                    measure_call(agent, noise_wav, should_move)
