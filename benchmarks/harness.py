"""Shared benchmark helpers. Speech comes from a manifest given on the command line."""

import argparse
import json
import os
import re
import subprocess
import sys
import time
import wave
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime

from snap_agent.audio.reader import read_mono
from snap_exporter.data.datasets import read_datasets

ALL_CORES_AGENT_COMMAND = [sys.executable, "-m", "snap_agent"]
AGENT_COMMAND = [*ALL_CORES_AGENT_COMMAND, "--threads", "2"]
SAMPLE_RATE = 16_000
CALL_S, DISTINCT_S = 60, 1200  # call length, and total distinct speech, in a call directory


def create_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("manifest", type=Path, help="labelled speech")
    return parser


def load_shuffled_clips(*manifests):
    clips = read_datasets(manifests, "eval")
    return [clips[index] for index in np.random.default_rng(0).permutation(len(clips))]


def concatenate_speech(manifest, seconds, is_synthetic=None):
    chunks, sample_count = [], 0
    for clip in (
        candidate
        for candidate in load_shuffled_clips(manifest)
        if is_synthetic in (None, candidate.is_synthetic)
    ):
        chunks.append(read_mono(clip.path))
        sample_count += len(chunks[-1])
        if sample_count >= seconds * SAMPLE_RATE:
            break
    return np.resize(np.concatenate(chunks), seconds * SAMPLE_RATE)


def normalize_level(samples):
    """Scale `samples` to an RMS of 0.05, a typical telephone level."""
    return samples * np.float32(0.05 / samples.std())


def format_percent(count, total):
    return f"{count} of {total} ({100 * count / total:.1f} %)"


def encode_pcm16(samples):
    return np.rint(samples.clip(-1, 1) * 32767).astype("<i2").tobytes()


def write_wav(path, samples, repeat_count=1):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        for _ in range(repeat_count):
            file.writeframes(encode_pcm16(samples))
    return path


def write_call_directory(manifest, count, directory):
    speech = concatenate_speech(manifest, DISTINCT_S, is_synthetic=False)
    directory.mkdir()
    for call_index, start in enumerate(
        np.linspace(0, (DISTINCT_S - CALL_S) * SAMPLE_RATE, count, dtype=int)
    ):
        write_wav(directory / f"{call_index:05}.wav", speech[start : start + CALL_S * SAMPLE_RATE])
    return directory


def read_peak_memory_mb(pid):
    """Return VmHWM of `pid` (Linux only). getrusage would include the parent's pre-fork memory."""
    match = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(match[1]) * 1024 / 1e6 if match else 0.0  # zombies and gVisor have none


def read_cpu_s(pid):
    """Return the user and system CPU time of `pid` (Linux only)."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def describe_machine():
    cpu_info = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", cpu_info, re.MULTILINE))
    return (
        f"{os.cpu_count()} cores of {fields}, {'with' if 'vnni' in cpu_info else 'no'} VNNI, "
        f"ONNX Runtime {onnxruntime.__version__}"
    )


@dataclass
class AgentRun:
    first_event_s: float
    total_s: float
    peak_mb: float
    summaries: list

    def sum_field(self, field):
        return sum(summary[field] for summary in self.summaries)

    def __str__(self):
        return (
            f"{self.sum_field('audio_s'):.0f} s of audio in {self.total_s:.2f} s "
            f"({self.sum_field('audio_s') / self.total_s:.0f}x real time), first event after "
            f"{self.first_event_s:.2f} s, peak {self.peak_mb:.0f} MB"
        )


def run_agent(*arguments, stdin=None, agent=AGENT_COMMAND):
    started, first_event_s, peak, summaries = time.perf_counter(), None, 0, []
    next_sample_time = started
    command = [*agent, *map(str, arguments)]
    with subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            first_event_s = first_event_s or time.perf_counter() - started
            with suppress(OSError):  # it has just exited
                if time.perf_counter() >= next_sample_time or b'"summary"' in line:
                    next_sample_time = time.perf_counter() + 0.1
                    peak = max(peak, read_peak_memory_mb(process.pid))
            if b'"summary"' in line:
                summaries.append(json.loads(line))
    if process.returncode:
        raise SystemExit(f"snap-agent exited with status {process.returncode}")
    return AgentRun(first_event_s, time.perf_counter() - started, peak, summaries)


def measure_median_ms(operation, run_count):
    operation()
    times = []
    for _ in range(run_count):
        started = time.perf_counter()
        operation()
        times.append(time.perf_counter() - started)
    return 1000 * float(np.median(times))
