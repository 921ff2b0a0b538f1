"""Helpers that run the commands, build their inputs and select from their outputs."""

import csv
import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import wave
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from helpers.schema import parse_event
from helpers.waiting import TIMEOUT_S, wait_until
from snap_agent import Error
from snap_agent.app.config.settings import Settings
from snap_agent.pipeline.items import Ended, Speech
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.context import SourceContext
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader
from snap_agent.sources.network.call_registry import CallRegistry
from snap_exporter.cli import main

ROOT = Path(__file__).parents[2]
AGENT_COMMAND = [sys.executable, "-m", "snap_agent"]


def require_dependency(is_present, description):
    """Skip the test unless `is_present`. Fail it instead if SNAP_TESTS_REQUIRE_ALL is set."""
    if not is_present:
        abort_test = pytest.fail if os.environ.get("SNAP_TESTS_REQUIRE_ALL") else pytest.skip
        abort_test(f"requires {description}")


def find_executable(name):
    require_dependency(shutil.which(name), f"the {name} program")
    return shutil.which(name)


def get_root_prefix(purpose):
    """Return the arguments that run a command as root. Skip the test if sudo needs a password."""
    if not os.getuid():
        return []
    if not shutil.which("sudo") or subprocess.run(["sudo", "-n", "true"]).returncode:
        pytest.skip(f"requires root, {purpose}: run `sudo -v` first")
    return ["sudo", "-n"]


def run_ffmpeg(source, target, options=""):
    arguments = ["-v", "error", "-y", "-i", source, *options.split(), target]
    subprocess.run([find_executable("ffmpeg"), *arguments], check=True, stdin=subprocess.DEVNULL)
    return target


def encode_pcm16(samples):
    return np.rint(np.clip(samples, -1, 1) * 32767).astype("<i2").tobytes()


def write_wav(path, samples, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1 if samples.ndim == 1 else samples.shape[1], 2, rate, 0, "NONE", ""))
        file.writeframes(encode_pcm16(samples))
    return path


def write_manifest(directory, rows):
    """Write a WAV file per row and return the manifest. A row needs `samples` and `label`."""
    directory.mkdir(exist_ok=True)
    with (directory / "clips.csv").open("w", newline="") as file:
        table = csv.DictWriter(file, ["path", *rows[0].keys() - {"samples"}], extrasaction="ignore")
        table.writeheader()
        for index, row in enumerate(rows):
            path = write_wav(directory / f"{index}.wav", row["samples"])
            table.writerow(row | {"path": path.name})
    return directory / "clips.csv"


def run_snap_model(*arguments):
    return main(list(map(str, arguments)))


def compute_logit(p):
    return float(np.log(p) - np.log1p(-p))


def filter_by_type(events, event_type):
    return [event for event in events if isinstance(event, event_type)]


def filter_by_name(events, name):
    return [event for event in events if event["event"] == name]


def check_no_crash(stderr):
    assert "Traceback" not in stderr, stderr
    assert "internal error" not in stderr, stderr


def run_agent(*arguments, **options):
    """Run snap-agent to completion. Return the CompletedProcess, with parsed `.events` added."""
    result = subprocess.run(
        [*AGENT_COMMAND, *map(str, arguments)],
        capture_output=True,
        timeout=5 * TIMEOUT_S,
        **options,
    )
    result.stderr = result.stderr.decode()
    check_no_crash(result.stderr)
    result.events = [parse_event(line) for line in result.stdout.splitlines()]
    return result


def find_free_port(socket_type=socket.SOCK_STREAM):
    with socket.socket(type=socket_type) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def split_chunks(data, size):
    return [data[offset : offset + size] for offset in range(0, len(data), size)]


def build_rtp_packet(sequence, timestamp, payload, payload_type=0, ssrc=1):
    return (
        struct.pack("!BBHII", 0x80, payload_type, sequence % 2**16, timestamp % 2**32, ssrc)
        + payload
    )


def create_call_registry(block_samples=16_000):
    return CallRegistry(SourceContext(Settings().source_options, SegmenterFactory(block_samples)))


def drain_queue(work_queue):
    return [item for items in iter(lambda: work_queue.take_batch(0), []) for item in items]


class Daemon:
    """A snap-agent subprocess whose output is collected. `__exit__` stops it with SIGTERM."""

    def __init__(self, *arguments, **options):
        self.process = subprocess.Popen(
            [*AGENT_COMMAND, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            **options,
        )
        self.events, self.stderr = [], []
        self._readers = [
            threading.Thread(
                target=self._read_lines, args=[self.process.stdout, parse_event, self.events]
            ),
            threading.Thread(
                target=self._read_lines, args=[self.process.stderr, bytes.decode, self.stderr]
            ),
        ]

    def __enter__(self):
        for reader in self._readers:
            reader.start()
        self.wait_for("ready")
        return self

    def __exit__(self, error_type, *error):
        try:
            status = self.stop()
        finally:
            self.process.kill()
        if error_type:
            print(*self.events[-30:], *self.stderr, sep="\n")
        else:
            check_no_crash("".join(self.stderr))
            assert status == 0

    def wait_for(self, name, count=1):
        wait_until(
            lambda: len(filter_by_name(self.events, name)) >= count, f"{count} {name} event(s)"
        )
        return filter_by_name(self.events, name)

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        status = self.process.wait(TIMEOUT_S)
        for reader in self._readers:
            reader.join()
        return status

    @staticmethod
    def _read_lines(pipe, parse, output):
        with pipe:
            for line in pipe:
                output.append(parse(line))


@contextmanager
def run_in_background(*command, **options):
    null_streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    with subprocess.Popen(
        [find_executable(command[0]), *command[1:]], **null_streams | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def run_command(*arguments, **options):
    """Run a control or history subcommand. Return the CompletedProcess, with text output."""
    return subprocess.run(
        [*AGENT_COMMAND, *map(str, arguments)], capture_output=True, text=True, **options
    )


def read_csv_rows(file):
    with file.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def segment_files(*paths, **options):
    """Return the pipeline items of `paths`, without running a model."""
    return list(segment_paths(map(str, paths), FileReader(SegmenterFactory(32_000, **options))))


def segment_samples(samples, rate=16_000, split_indices=(), **options):
    factory, samples = SegmenterFactory(32_000, **options), samples.reshape(len(samples), -1)
    segmenter = factory.create_segmenter(factory.create_origin("test"), "pcm")
    chunks = np.split(samples.astype(np.float32), sorted(split_indices))
    return [
        item for chunk in chunks for item in segmenter.push_samples(chunk, rate)
    ] + segmenter.close()


def concatenate_speech(items):
    return np.concatenate([[], *(item.block.samples for item in filter_by_type(items, Speech))])


def get_speech_durations(items):
    """Return seconds of speech, keyed by track or channel."""
    return {
        item.origin.track or item.origin.channel: item.speech_samples / 16_000
        for item in filter_by_type(items, Ended)
    }


def get_error_messages(items):
    return [item.message for item in filter_by_type(items, Error)]


AUDIOSOCKET_ID = b"\x01\x00\x10" + (7).to_bytes(16)


def build_audiosocket_audio(samples):
    return b"".join(
        struct.pack("!BH", 0x12, len(payload)) + payload
        for payload in split_chunks(encode_pcm16(samples), 640)
    )


def send_audiosocket_call(port, samples):
    """Send 16 kHz `samples` as one call, as fast as the agent reads them."""
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(AUDIOSOCKET_ID + build_audiosocket_audio(samples) + bytes(3))
