"""Feeds our own parsers mutated input, with a clean call beside it that must not change.

    PYTHONPATH=tests python -m helpers.fuzz TARGET [SECONDS]

runs one under a memory cap, and stops at the first traceback, hang or change in the clean call.
"""

import base64
import binascii
import faulthandler
import gzip
import io
import json
import random
import resource
import struct
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections import Counter
from contextlib import closing, suppress
from email.message import EmailMessage
from itertools import zip_longest
from pathlib import Path

import numpy as np

from helpers import captures
from helpers.support import (
    AUDIOSOCKET_ID,
    ROOT,
    build_rtp_packet,
    concatenate_speech,
    create_call_registry,
    drain_queue,
    get_error_messages,
    run_ffmpeg,
    split_chunks,
)
from snap_agent import ConfigError, InputError
from snap_agent.app.config.settings import Settings, load_settings
from snap_agent.audio.reader import READ_ERRORS, read_stream
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.files.reader import FileReader, InputFile
from snap_agent.sources.network.audiosocket import AudioSocketSession
from snap_agent.sources.network.endpoint import Endpoint
from snap_agent.sources.network.rtp import RtpReceiver
from snap_agent.sources.network.websocket_protocol import WebSocketSession
from snap_exporter.data.datasets import read_datasets

MEMORY_CAP_BYTES, HANG_TIMEOUT_S = 2 << 30, 60
BOUNDARY_VALUES = [
    b"\0\0\0\0",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\x7f\xff\xff\xff",
    b"\1\0",
    b"\r\n",
    b"9" * 30,
    b'"',
]
CODECS = ["opus", "gsm", "g722", "g729", "g723", "g726", "ilbc", "speex", "amr", "amr-wb", "slin16"]
OPTIONS = Settings().source_options


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 4, 16])):
        offset = rng.randrange(1 + min(len(content), rng.choice([64, 600, len(content)])))
        offset = rng.choice([offset, offset, len(content) - offset])
        size, source_offset = rng.choice([1, 1, 2, 4, 40, 900]), rng.randrange(1 + len(content))
        replacement = rng.choice(
            [
                rng.randbytes(size),
                rng.choice(BOUNDARY_VALUES),
                content[source_offset : source_offset + size],
            ]
        )
        content[offset : offset + rng.choice([len(replacement)] * 4 + [0, size + 7])] = replacement
    return bytes(content[: rng.randrange(1 + len(content))] if rng.random() < 0.1 else content)


def mutate_some(parts, rng):
    mutation_rate = rng.choice([0.02, 0.2, 1])
    return [mutate_bytes(item, rng) if rng.random() < mutation_rate else item for item in parts]


def segment_content(name, content, counters):
    items = list(
        FileReader(SegmenterFactory(16_000)).read_input(InputFile(name, io.BytesIO(content), True))
    )
    assert items, "the input produced no item"
    for message in get_error_messages(items):
        assert "internal error" not in message, message
    counters["errors"] += bool(get_error_messages(items))
    return items


def create_file_fuzzer(directory, wav, mulaw, seeds):
    clean = concatenate_speech(segment_content("a.wav", wav.read_bytes(), Counter()))

    def run_round(rng, counters):
        name, content = rng.choice(list(seeds.items()))
        segment_content(name, content := mutate_bytes(content, rng), counters)
        if name.endswith("wav"):
            with suppress(*READ_ERRORS):
                list(read_stream(io.BytesIO(content), None))
        if counters["rounds"] % 50 == 0:
            assert np.array_equal(
                concatenate_speech(segment_content("a.wav", wav.read_bytes(), Counter())), clean
            )

    return run_round


def create_recordings_fuzzer(directory, wav, mulaw):
    ffmpeg_options = {
        "a.wav": "",
        "b.wav": "-rf64 always",
        "a.opus": "",
        "a.m4a": "",
        "a.mka": "",
        "a.flac": "",
    }
    ffmpeg_options |= {
        "a.g726": "-c:a g726 -f g726",
        "a.g723": "-f g723_1",
        "a.vox": "-f u8",
        "a.ilbc": "-f u8",
    }
    seeds = {
        n: run_ffmpeg(wav, directory / n, f"-t 0.3 -ar 8000 {o}").read_bytes()
        for n, o in ffmpeg_options.items()
    }
    seeds |= {f"twice-{name}": 2 * seeds[name] for name in ("a.wav", "a.opus", "a.m4a")}
    seeds["big.wav"] = subprocess.check_output(
        ["sox", "-V1", directory / "a.wav", "-B", "-twav", "-"]
    )
    return create_file_fuzzer(directory, wav, mulaw, seeds)


def create_archives_fuzzer(directory, wav, mulaw):
    member, seeds = wav.read_bytes()[:3000], {}
    for method in zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA:
        with zipfile.ZipFile(directory / "a.zip", "w", method) as archive:
            for name, item in {"a.wav": member, **seeds}.items():
                archive.writestr(name, item)
        seeds[f"archive{method}.zip"] = (directory / "a.zip").read_bytes()
    with tarfile.open(directory / "a.tar", "w") as archive:
        archive.add(directory / "a.zip", "long" * 40 + ".zip")
    mail = EmailMessage()
    mail.add_attachment(member, "audio", "wav", filename="é.wav")
    tar = (directory / "a.tar").read_bytes()
    seeds |= {"archive.tar": tar, "archive.tgz": gzip.compress(tar), "archive.eml": bytes(mail)}
    forward = EmailMessage()
    forward.add_attachment(bytes(mail), "message", "global")
    seeds["archive.mbox"] = 2 * (b"From a Thu Jan  7 10:00:00 2027\n" + bytes(forward))
    lines = map(binascii.b2a_uu, split_chunks(member, 45))
    seeds["uuencoded.eml"] = b"To: a\n\nbegin 644 a.wav\n" + b"".join(lines) + b"`\nend\n"
    return create_file_fuzzer(directory, wav, mulaw, seeds)


def build_other_call(mulaw, rng):
    endpoints = ("2001:db8::1", 6000), ("2001:db8::2", 7000)
    types = f"96 {rng.choice(CODECS)}/8000"
    invite = captures.build_sip_message(captures.INVITE, endpoints[0], types, call_id="other call")
    signalling = [
        captures.build_tcp_packet(*endpoints, 70 * n, item)
        for n, item in enumerate(split_chunks(invite, 70))
    ]
    fragment = captures.build_ip_packet("198.51.100.1", "198.51.100.2", 17, invite[:64], 0x2000)
    media = captures.build_rtp_stream(
        mulaw[:40], endpoints, payload_type=rng.choice([0, 4, 18, 96])
    )
    return [
        *(
            (0, item)
            for item in [*signalling, fragment, captures.build_udp_packet(*endpoints, invite)]
        ),
        *media,
    ]


def create_capture_files_fuzzer(directory, wav, mulaw):
    (directory / "a.pcap").write_bytes(
        content := captures.build_pcap(
            captures.build_call_setup() + captures.build_rtp_stream(mulaw[:40])
        )
    )
    pcapng = subprocess.check_output(["editcap", "-F", "pcapng", directory / "a.pcap", "-"])
    return create_file_fuzzer(directory, wav, mulaw, {"a.pcap": content, "a.pcapng": pcapng})


def create_captured_packets_fuzzer(directory, wav, mulaw):
    call = captures.build_call_setup() + captures.build_rtp_stream(mulaw)
    clean = concatenate_speech(segment_content("a.pcap", captures.build_pcap(call), Counter()))

    def run_round(rng, counters):
        times, packets = zip(*build_other_call(mulaw, rng), strict=True)
        mutated_packets = [
            (t, item) for t, item in zip(times, mutate_some(packets, rng), strict=True) if item
        ]
        items = segment_content("a.pcap", captures.build_pcap(call + mutated_packets), counters)
        clean_call_items = [
            item for item in items if hasattr(item, "block") and item.origin.call_id == "c1"
        ]
        assert np.array_equal(concatenate_speech(clean_call_items), clean)

    return run_round


def create_isolation_fuzzer(mulaw, send_mutated):
    """`send_mutated` is a generator that advances once per packet of the clean call."""

    def receive_call(steps):
        registry = create_call_registry()
        with closing(RtpReceiver(registry, Endpoint.parse_url("rtp://:1", OPTIONS))) as receiver:
            packets = [build_rtp_packet(n, 160 * n, item) for n, item in enumerate(mulaw)]
            for packet, _ in zip_longest(packets, steps(registry, receiver)):
                receiver.datagram_received(packet or b"", ("127.0.0.1", 2))
        items = drain_queue(registry.context.work_queue)
        return concatenate_speech(
            [item for item in items if hasattr(item, "block") and ":2/" in str(item.origin.call_id)]
        )

    clean = receive_call(lambda registry, receiver: [])

    def run_round(rng, counters):
        assert np.array_equal(receive_call(lambda *arguments: send_mutated(rng, *arguments)), clean)

    return run_round


def create_rtp_socket_fuzzer(directory, wav, mulaw):
    def send_mutated(rng, registry, receiver):
        endpoint = Endpoint.parse_url(f"rtp://:1?codec={rng.choice(CODECS)}", OPTIONS)
        payload_type, size = (
            rng.choice([0, 3, 4, 9, 18, 96, 96, 96]),
            rng.choice([20, 32, 33, 48, 50, 160]),
        )
        packets = [
            build_rtp_packet(n, 160 * n, item[:size], payload_type) for n, item in enumerate(mulaw)
        ]
        with closing(RtpReceiver(registry, endpoint)) as second_receiver:
            for packet in mutate_some(packets, rng):
                yield rng.choice([second_receiver, second_receiver, receiver]).datagram_received(
                    packet, ("127.0.0.1", 3)
                )

    return create_isolation_fuzzer(mulaw, send_mutated)


def create_audiosocket_fuzzer(directory, wav, mulaw):
    frames = [AUDIOSOCKET_ID, *(struct.pack("!BH", 0x10, len(item)) + item for item in mulaw)]

    def send_mutated(rng, registry, receiver):
        query = rng.choice(["", f"?codec={rng.choice(CODECS)}"])
        session = AudioSocketSession(
            registry, Endpoint.parse_url(f"audiosocket://:1{query}", OPTIONS)
        )
        with closing(session), suppress(InputError):
            yield from map(session.receive_bytes, mutate_some(frames, rng))

    return create_isolation_fuzzer(mulaw, send_mutated)


def create_websocket_fuzzer(directory, wav, mulaw):
    def send_mutated(rng, registry, receiver):
        media_format = {"encoding": rng.choice([*CODECS, "PCMU"]), "sample_rate": 8000}
        messages = [{"event": "start", "start": {"media_format": media_format}}]
        for n, item in enumerate(mulaw[:50]):
            media = {"track": "ab"[n % 2], "chunk": n // 2, "timestamp": 10 * n}
            messages.append(
                {"event": "media", "media": media | {"payload": base64.b64encode(item).decode()}}
            )
        texts = [b"MEDIA_START format:ulaw", *(json.dumps(item).encode() for item in messages)]
        with closing(WebSocketSession(registry, "ws", None, None, lambda call: None)) as session:
            for text in mutate_some(texts, rng):
                with suppress(InputError):
                    yield session.receive_message(
                        text if rng.random() < 0.05 else text.decode(errors="replace")
                    )

    return create_isolation_fuzzer(mulaw, send_mutated)


def create_manifests_and_settings_fuzzer(directory, wav, mulaw):
    manifest = f'path,label,speaker\n{wav.name},spoof,"a, b"\n{wav.name},fake,c\n'.encode()
    lines = (ROOT / "config.yaml").read_bytes().splitlines(keepends=True)
    config = b"".join(item for item in lines if not item.startswith(b"#"))

    def run_round(rng, counters):
        (directory / "a.csv").write_bytes(mutate_bytes(manifest, rng))
        (directory / "a.yaml").write_bytes(mutate_bytes(config, rng))
        with suppress(ConfigError):
            read_datasets([directory / "a.csv"], "eval")
        with suppress(ConfigError):
            load_settings(directory / "a.yaml", {})

    return run_round


TARGETS = {
    factory.__name__.removeprefix("create_").removesuffix("_fuzzer"): factory
    for factory in (
        create_recordings_fuzzer,
        create_archives_fuzzer,
        create_capture_files_fuzzer,
        create_captured_packets_fuzzer,
        create_rtp_socket_fuzzer,
        create_audiosocket_fuzzer,
        create_websocket_fuzzer,
        create_manifests_and_settings_fuzzer,
    )
}


def run_fuzzer(target, directory, rounds=10**9, seconds=10**9, first_seed=0):
    wav = directory / "speech.wav"
    subprocess.run(["flite", "-voice", "slt", "-t", "Read me the code now.", "-o", wav], check=True)
    mulaw = split_chunks(
        run_ffmpeg(wav, directory / "speech.ulaw", "-f mulaw -ar 8000").read_bytes(), 160
    )
    run_round, counters, end = (
        TARGETS[target](directory, wav, mulaw),
        Counter(),
        time.monotonic() + seconds,
    )
    while counters["rounds"] < rounds and (start_time := time.monotonic()) < end:
        faulthandler.dump_traceback_later(HANG_TIMEOUT_S, exit=True, file=sys.__stderr__)
        try:
            run_round(random.Random(first_seed + counters["rounds"]), counters)
        except Exception as error:
            error.add_note(f"{target}, round {first_seed + counters['rounds']}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
        counters["rounds"] += 1
        counters["slowest ms"] = max(
            counters["slowest ms"], round(1000 * (time.monotonic() - start_time))
        )
    return counters


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    with tempfile.TemporaryDirectory() as name:
        counters = run_fuzzer(sys.argv[1], Path(name), seconds=float([*sys.argv, 600][2]))
    print(sys.argv[1], dict(counters), f"{time.process_time():.0f} s of CPU")
