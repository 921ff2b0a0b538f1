"""Milliseconds per second of speech through each interface, on a small and a large input.

Start-up time is excluded for the agent and included for `snap-model`. TCP clients send as fast as
backpressure allows. RTP and `app:auto` have no backpressure, so they run in real time and are
measured in CPU time per core.
"""

import json
import re
import socket
import subprocess
import sys
import tempfile
import time
import zipfile
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.request import urlopen
from uuid import uuid4

import numpy as np
import psutil
import pytest
from websockets.sync.client import connect

from harness import (
    AGENT_COMMAND,
    ALL_CORES_AGENT_COMMAND,
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    encode_pcm16,
    run_agent,
    write_wav,
)
from snap_agent import Detector
from snap_exporter.data.augmentation.codecs import encode_audio

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import captures, sound_servers
from helpers.support import (
    AUDIOSOCKET_ID,
    build_audiosocket_audio,
    build_rtp_packet,
    find_free_port,
    split_chunks,
)

CLIP_S, RTP_CALL_COUNT = 6, 8
MAX_APPLICATION_S = 30


def measure_command(*flags, **options):
    run = run_agent(*flags, **options)
    return (run.total_s - run.first_event_s) / run.sum_field("speech_s")


def measure_operation(operation):
    started = time.perf_counter()
    operation()
    return (time.perf_counter() - started) / speech_s


def push_in_packets():
    stream = detector.stream(SAMPLE_RATE)
    for packet in speech.reshape(-1, SAMPLE_RATE // 50):
        stream.push(packet)
    stream.close()


@contextmanager
def start_agent(*flags, command=AGENT_COMMAND):
    """Yield the process and its first line of output."""
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE) as agent:
        try:
            yield agent, agent.stdout.readline()
        finally:
            agent.terminate()


@contextmanager
def start_listener(scheme):
    with start_agent("--input", f"{scheme}://127.0.0.1:{(port := find_free_port())}") as (agent, _):
        yield port, agent


def measure_cpu_time(agent, send):
    """Return the CPU time per core of `agent` and its children, for a second of speech."""

    def get_cpu_s():
        parent = psutil.Process(agent.pid)
        return sum(sum(process.cpu_times()[:4]) for process in [parent, *parent.children(True)])

    before = get_cpu_s()
    send()
    time.sleep(1)
    cpu_s = get_cpu_s() - before
    agent.terminate()
    return cpu_s / 2 / sum(json.loads(line).get("speech_s", 0) for line in agent.stdout)


def measure_until_summary(scheme, send):
    with start_listener(scheme) as (port, agent):
        return measure_operation(
            lambda: (send(port), next(line for line in agent.stdout if b'"summary"' in line))
        )


def send_audiosocket(port):
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(AUDIOSOCKET_ID + build_audiosocket_audio(speech))


def send_websocket(port):
    with connect(
        f"ws://127.0.0.1:{port}/?codec=s16le&rate={SAMPLE_RATE}", close_timeout=60
    ) as client:
        for message in split_chunks(encode_pcm16(speech), 640):
            client.send(message)


def measure_rtp():
    calls = split_chunks(payloads, max(len(payloads) // RTP_CALL_COUNT, 50 * CLIP_S))

    def send_packets():
        for n, payload_batch in enumerate(zip(*calls, strict=False)):
            for ssrc, payload in enumerate(payload_batch):
                sender.sendto(build_rtp_packet(n, 160 * n, payload, ssrc=ssrc), ("127.0.0.1", port))
            time.sleep(0.02)

    with start_listener("rtp") as (port, agent), socket.socket(type=socket.SOCK_DGRAM) as sender:
        return measure_cpu_time(agent, send_packets)


def measure_application():
    call = write_wav(directory / "call.wav", speech[: MAX_APPLICATION_S * SAMPLE_RATE])

    def play_call():
        with (
            sound_servers.hold_microphone("Phone"),
            sound_servers.play_audio("Phone", call) as player,
        ):
            player.wait()

    with (
        pytest.MonkeyPatch.context() as patch,
        sound_servers.isolate_sound_environment(patch) as server_directory,
        sound_servers.run_desktop_server("pulseaudio", server_directory),
        start_agent("--input", "app:auto") as (agent, _),
    ):
        time.sleep(1)  # for the capture process to start
        return measure_cpu_time(agent, play_call)


def measure_upload():
    flags = "console", "--no-browser", "--history", create_history_path()
    with start_agent(*flags, command=ALL_CORES_AGENT_COMMAND) as (_, line):
        url = re.search(r"http://\S+", line.decode())[0]

        def check_file(file):
            urlopen(f"{url}check?name={file.name}", file.read_bytes()).close()
            while re.search(rb'data-state="(?!done)', urlopen(f"{url}check").read()):
                time.sleep(0.03)

        check_file(prompt)  # which loads the model
        return measure_operation(lambda: check_file(wav))


class WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(204)
        self.end_headers()


def measure_webhook():
    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        result = measure_command("--input", clips, "--webhook", url)
        server.shutdown()
    return result


def create_history_path():
    """Return a new path, because a history would skip the files that it has seen."""
    return directory / f"{uuid4()}.db"


def measure_snap_model(*command_arguments):
    program = Path(sys.executable).with_name("snap-model")
    return measure_operation(
        lambda: subprocess.run([program, *command_arguments], capture_output=True, check=True)
    )


def measure_stdin():
    with wav.open("rb") as pipe:
        return measure_command("--input", "-", stdin=pipe)


INTERFACES = {
    "file": lambda: measure_command("--input", wav),
    "directory of 6 s files": lambda: measure_command("--input", clips),
    "stdin": measure_stdin,
    "capture": lambda: measure_command("--input", directory / "a.pcap"),
    "zip of 6 s files": lambda: measure_command("--input", directory / "a.zip"),
    "--report": lambda: measure_command("--input", wav, "--report", directory / "a.html"),
    "--ignore": lambda: measure_command("--input", wav, "--ignore", prompt),
    "--history": lambda: measure_command("--input", clips, "--history", create_history_path()),
    "--keep-audio": lambda: measure_command(
        "--input", wav, "--keep-audio", "--history", create_history_path()
    ),
    "--metadata": lambda: measure_command("--input", clips, "--metadata", directory / "a.csv"),
    "--webhook": measure_webhook,
    "--references": lambda: measure_command("--input", wav, "--references", prompt.parent),
    "console upload": measure_upload,
    "score_file": lambda: measure_operation(lambda: detector.score_file(wav)),
    "push, 20 ms": lambda: measure_operation(push_in_packets),
    "AudioSocket": lambda: measure_until_summary("audiosocket", send_audiosocket),
    "WebSocket": lambda: measure_until_summary("ws", send_websocket),
}
SLOW_INTERFACES = {  # which are measured once
    "RTP": measure_rtp,
    "app:auto": measure_application,
    "eval": lambda: measure_snap_model("eval", "starter", "--data", clips.parent),
    "trace": lambda: measure_snap_model("trace", clips),
    "adapt": lambda: measure_snap_model(
        "adapt", "starter", "--data", clips.parent, "--out", directory / "m"
    ),
}

parser = create_parser(__doc__)
parser.add_argument("--seconds", type=int, nargs="+", default=[12, 120])
parser.add_argument("--runs", type=int, default=3, help="the median is reported")
arguments = parser.parse_args()
detector, table = Detector(threads=2), {name: [] for name in INTERFACES | SLOW_INTERFACES}
for seconds in arguments.seconds:
    with tempfile.TemporaryDirectory() as name:
        directory, speech = (
            Path(name),
            concatenate_speech(arguments.manifest, seconds, is_synthetic=False),
        )
        wav, clips = write_wav(directory / "a.wav", speech), directory / "data/real"
        (directory / "known").mkdir()
        prompt = write_wav(
            directory / "known/prompt.wav",
            concatenate_speech(arguments.manifest, 5, is_synthetic=True),
        )
        clips.mkdir(parents=True)
        with zipfile.ZipFile(directory / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for clip_index, clip in enumerate(np.split(speech, seconds // CLIP_S)):
                archive.write(write_wav(clips / f"{clip_index}.wav", clip), f"{clip_index}.wav")
        rows = (f"{clip.name},C-{clip.stem}\n" for clip in clips.iterdir())
        (directory / "a.csv").write_text("file,call_id\n" + "".join(rows))
        payloads = split_chunks(encode_audio(speech, "mulaw", "pcm_mulaw", 8000), 160)
        (directory / "a.pcap").write_bytes(captures.build_pcap(captures.build_rtp_stream(payloads)))
        speech_s = run_agent("--input", wav).sum_field("speech_s")
        timings = {title: [] for title in table}
        for interfaces in *[INTERFACES] * arguments.runs, SLOW_INTERFACES:
            for title, measure in interfaces.items():
                timings[title].append(1000 * measure())
        for title, values in timings.items():
            ratio = np.median(values) / np.median(timings["file"])
            table[title].append(f"{np.median(values):.1f} ({ratio:.2f})")
for title, figures in table.items():
    print(f"| {title} | {' | '.join(figures)} |")
