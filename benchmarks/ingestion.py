"""Single-core throughput without the model: a 1 GB capture, a long file and live RTP."""

import os
import sys
import tempfile
import time
from contextlib import closing
from heapq import merge
from pathlib import Path

import numpy as np

from harness import SAMPLE_RATE, concatenate_speech, create_parser, read_peak_memory_mb, write_wav
from snap_agent.app.config.settings import Settings
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import Segmenter, SegmenterFactory
from snap_agent.sources.files.batch import segment_paths
from snap_agent.sources.files.reader import FileReader
from snap_agent.sources.network.endpoint import Endpoint
from snap_agent.sources.network.rtp import RtpReceiver
from snap_exporter.data.augmentation.codecs import encode_audio

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from helpers import captures
from helpers.support import build_rtp_packet, create_call_registry, drain_queue, split_chunks

CALL_PACKETS, CALLS_PER_SECOND = 1500, 2  # 30 s each way, so 60 calls at once


def generate_call_frames(call_index):
    start_s, name = call_index / CALLS_PER_SECOND, f"call{call_index}"
    endpoints = ("192.0.2.1", 10_000 + 2 * call_index), ("192.0.2.2", 20_000 + 2 * call_index)
    yield from captures.build_call_setup(endpoints, start_s, call_id=name)
    side_payloads = [
        payloads[(37 * call_index + 5000 * side) % 10_000 :][:CALL_PACKETS] for side in (0, 1)
    ]
    for n in range(CALL_PACKETS):
        for side in 0, 1:
            yield (
                start_s + n / 50,
                captures.build_udp_packet(
                    endpoints[side],
                    endpoints[1 - side],
                    build_rtp_packet(n, 160 * n, side_payloads[side][n]),
                ),
            )
    yield from captures.build_bye(start_s + CALL_PACKETS / 50, name)


def generate_background_frames(count, seconds):
    rng, endpoints = np.random.default_rng(0), (("198.51.100.1", 443), ("198.51.100.2", 50_000))
    for n in range(count):
        body = rng.bytes(1400 if n % 4 else 120)
        yield (
            n * seconds / count,
            captures.build_tcp_packet(*endpoints, n, body)
            if n % 2
            else captures.build_udp_packet(*endpoints, body),
        )


def measure_segmentation(file):
    """Return total CPU seconds, CPU seconds in `Segmenter.push`, and the stream count."""
    segmenter_cpu_s, push = [0.0], Segmenter.push_samples

    def push_with_timing(*push_arguments):
        started = time.process_time()
        items = push(*push_arguments)
        segmenter_cpu_s[0] += time.process_time() - started
        return items

    Segmenter.push_samples, started, stream_count = push_with_timing, time.process_time(), 0
    for item in segment_paths([str(file)], FileReader(SegmenterFactory(2 * SAMPLE_RATE))):
        stream_count += isinstance(item, Ended)
        if isinstance(item, Ended) and stream_count % (arguments.calls // 2) == 0:
            print(f"  after {stream_count} streams: peak {read_peak_memory_mb(os.getpid()):.0f} MB")
    Segmenter.push_samples = push
    return time.process_time() - started, segmenter_cpu_s[0], stream_count


def measure_capture():
    file, call_count = directory / "a.pcap", arguments.calls
    with file.open("wb") as output_file:
        output_file.write(captures.build_pcap_header())
        sources = [
            *map(generate_call_frames, range(call_count)),
            generate_background_frames(1150 * call_count, call_count / CALLS_PER_SECOND + 30),
        ]
        output_file.writelines(
            captures.build_pcap_record(*frame)
            for frame in merge(*sources, key=lambda frame: frame[0])
        )
    megabytes, (total_s, gate_s, stream_count) = (
        file.stat().st_size / 1e6,
        measure_segmentation(file),
    )
    print(
        f"{megabytes:.0f} MB, {stream_count} streams: {megabytes / (total_s - gate_s):.0f} MB/s "
        f"to decoded audio, {megabytes / total_s:.0f} MB/s with echo and the speech gate"
    )


def measure_live_rtp(call_count=48):
    """Drive the RTP receiver as the network thread does, without a socket: one tick per 100 ms."""
    registry = create_call_registry(2 * SAMPLE_RATE)
    packets = [
        [build_rtp_packet(n, 160 * n, payloads[200 * c + n], ssrc=c) for c in range(call_count)]
        for n in range(1500)
    ]
    started = time.process_time()
    with closing(
        RtpReceiver(registry, Endpoint.parse_url("rtp://:1", Settings().source_options))
    ) as receiver:
        for n, packet_batch in enumerate(packets, 1):
            for packet in packet_batch:
                receiver.datagram_received(packet, ("127.0.0.1", 2))
            if n % 5 == 0:
                receiver.handle_tick()
                registry.handle_tick()
                drain_queue(registry.context.work_queue)
    print(f"RTP: {1000 * (time.process_time() - started) / call_count / 30:.2f} ms a call-second")


parser = create_parser(__doc__)
parser.add_argument("--calls", type=int, default=500)
arguments = parser.parse_args()
speech = concatenate_speech(arguments.manifest, 300)
payloads = split_chunks(encode_audio(speech, "mulaw", "pcm_mulaw", 8000), 160)
with tempfile.TemporaryDirectory() as name:
    directory = Path(name)
    measure_live_rtp()
    print(
        f"WAV: {1200 / measure_segmentation(write_wav(directory / 'a.wav', speech, 4))[0]:.0f} "
        f"times real time"
    )
    measure_capture()
