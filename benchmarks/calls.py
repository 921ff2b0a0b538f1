"""Concurrent real-time AudioSocket calls on loopback: latency, gaps and memory. Linux only."""

import json
import socket
import struct
import subprocess
import time
import uuid
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import NamedTemporaryFile
from threading import Thread

import numpy as np
import soxr

from harness import (
    AGENT_COMMAND,
    SAMPLE_RATE,
    concatenate_speech,
    create_parser,
    encode_pcm16,
    read_cpu_s,
    read_peak_memory_mb,
)

PHONE_RATE, PACKET_S = 8000, 0.02
RAMP_UP_S = 2  # call start times are spread evenly over this interval
PACKET_BYTES = round(2 * PHONE_RATE * PACKET_S)
CALLS_PER_SENDER = 125
SUMMARY_TIMEOUT_S = 120


class AgentServer:
    """A running agent that listens for AudioSocket calls, and the events that it has written."""

    def __init__(self, process, port):
        self.pid, self.port, self._events = process.pid, port, []
        self.provider = json.loads(process.stdout.readline())["provider"]
        Thread(target=self._read_events, args=[process.stdout], daemon=True).start()

    def get_events(self, name):
        """Return (receive time, event) for each event of type `name`."""
        return [pair for pair in self._events if pair[1]["event"] == name]

    def wait_for_summaries(self, count):
        deadline = time.monotonic() + SUMMARY_TIMEOUT_S
        while len(self.get_events("summary")) < count:
            if time.monotonic() > deadline:
                raise TimeoutError(f"expected {count} summaries within {SUMMARY_TIMEOUT_S} s")
            time.sleep(0.05)

    def _read_events(self, lines):
        for line in lines:
            self._events.append((time.monotonic(), json.loads(line)))


@contextmanager
def start_agent(agent_command, max_streams=128):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with NamedTemporaryFile("w", suffix=".yaml", buffering=1) as config:
        print(f"max_streams: {max_streams}", file=config)
        flags = ["--input", f"audiosocket://127.0.0.1:{port}", "--config", config.name]
        process = subprocess.Popen([*agent_command, *flags], stdout=subprocess.PIPE)
        try:
            yield AgentServer(process, port)
        finally:
            process.terminate()
            process.wait()


def send_calls(port, calls, packet_s=PACKET_S):
    """Send each (start time, PCM) of `calls`. Return the start times by call id, and the lag."""
    call_ids = [uuid.uuid4() for _ in calls]
    schedule = sorted(
        (start_time + (offset // PACKET_BYTES + 1) * packet_s, index, offset)
        for index, (start_time, audio) in enumerate(calls)
        for offset in range(0, len(audio), PACKET_BYTES)
    )
    connections, max_lag_s = {}, 0.0
    for send_time, index, offset in schedule:
        if (lag_s := time.monotonic() - send_time) < 0:
            time.sleep(max(-lag_s, 0.002))
        max_lag_s = max(max_lag_s, lag_s)
        if offset == 0:
            connections[index] = socket.create_connection(("127.0.0.1", port))
            connections[index].sendall(b"\x01\x00\x10" + call_ids[index].bytes)
        audio = calls[index][1]
        packet = audio[offset : offset + PACKET_BYTES]
        connections[index].sendall(struct.pack("!BH", 0x10, len(packet)) + packet)
        if offset + PACKET_BYTES >= len(audio):
            connections.pop(index).close()
    return {str(key): call[0] for key, call in zip(call_ids, calls, strict=True)}, max_lag_s


def load_phone_speech(manifest, is_synthetic):
    return soxr.resample(concatenate_speech(manifest, 300, is_synthetic), SAMPLE_RATE, PHONE_RATE)


def encode_excerpt(speech, index, seconds):
    start = index * 7 * PHONE_RATE
    return encode_pcm16(speech.take(np.arange(start, start + seconds * PHONE_RATE), mode="wrap"))


def measure_load(agent_command, speech, call_count, seconds):
    """Return a line that describes `call_count` concurrent calls of `seconds` each."""
    excerpts = [encode_excerpt(speech, index, seconds) for index in range(call_count)]
    sender_count = -(-call_count // CALLS_PER_SENDER)
    with (
        get_context("fork").Pool(sender_count) as senders,
        start_agent(agent_command, max(128, call_count)) as agent,
    ):
        first_time, first_cpu_s = time.monotonic() + 0.5, read_cpu_s(agent.pid)
        calls = [
            (first_time + index * RAMP_UP_S / call_count, audio)
            for index, audio in enumerate(excerpts)
        ]
        jobs = [(agent.port, calls[first::sender_count]) for first in range(sender_count)]
        results = senders.starmap(send_calls, jobs)
        agent.wait_for_summaries(call_count)
        cpu_s, peak_mb = read_cpu_s(agent.pid) - first_cpu_s, read_peak_memory_mb(agent.pid)
    start_times = {key: value for times, _ in results for key, value in times.items()}
    scores = [
        (receive_time - start_times[event["call_id"]], event)
        for receive_time, event in agent.get_events("score")
    ]
    last_scores = {(event["call_id"], event["speaker"]): event for _, event in scores}
    # Each speaker's partial final block is scored at hang-up, so its latency starts there.
    latencies_s = [
        elapsed_s - seconds
        if event is last_scores[event["call_id"], event["speaker"]] and elapsed_s > seconds
        else elapsed_s - event["end_s"]
        for elapsed_s, event in scores
    ]
    speech_s = sum(event["speech_s"] for _, event in agent.get_events("summary"))
    return (
        f"{call_count} calls on {agent.provider}, {speech_s / call_count / seconds:.0%} speech: "
        f"{len(scores)} scores, {len(agent.get_events('gap'))} gaps, 95 % within "
        f"{1000 * np.quantile(latencies_s or [0], 0.95):.0f} ms, {cpu_s / seconds:.1%} of a core, "
        f"peak {peak_mb:.0f} MB; senders lagged by up to {max(lag for _, lag in results):.2f} s"
    )


def measure_churn(agent_command, speech, call_count):
    with start_agent(agent_command) as agent:
        for completed_count in range(10, call_count + 1, 10):
            excerpts = [encode_excerpt(speech, completed_count + n, 2) for n in range(10)]
            send_calls(agent.port, [(0, audio) for audio in excerpts], packet_s=0)
            agent.wait_for_summaries(completed_count)
            if completed_count % (call_count // 4) == 0:
                descriptor_count = len(list(Path(f"/proc/{agent.pid}/fd").iterdir()))
                print(
                    f"after {completed_count} calls: peak {read_peak_memory_mb(agent.pid):.0f} MB, "
                    f"{descriptor_count} open files"
                )


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument("--calls", type=int, nargs="*", default=[1, 48])
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--mixed", action="store_true", help="synthetic speech too")
    parser.add_argument("--silence", action="store_true", help="also measure a silent call")
    parser.add_argument("--churn", type=int, help="also make this many short calls")
    arguments = parser.parse_args()
    agent_command = [*AGENT_COMMAND, "--model", arguments.model]
    speech = load_phone_speech(arguments.manifest, None if arguments.mixed else False)
    for count in arguments.calls:
        print(measure_load(agent_command, speech, count, arguments.seconds))
    if arguments.silence:
        noise = np.random.default_rng(0).normal(0, 3e-4, 15 * PHONE_RATE)
        print(measure_load(agent_command, noise, 1, 15))
    if arguments.churn:
        measure_churn(agent_command, speech, arguments.churn)


if __name__ == "__main__":
    main()
