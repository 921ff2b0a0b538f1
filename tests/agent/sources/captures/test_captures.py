"""Capture files and their RTP streams: formats, timing, loss and codecs."""

import gzip
import re
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from helpers.captures import (
    CALLEE,
    CALLER,
    INVITE,
    LINKS,
    OK,
    OPUS,
    build_bye,
    build_call_setup,
    build_exchange,
    build_ip_packet,
    build_pcap,
    build_rtp_stream,
    build_sip_message,
    build_sip_packet,
    build_tcp_packet,
    build_udp_packet,
)
from helpers.support import (
    Daemon,
    build_rtp_packet,
    concatenate_speech,
    filter_by_name,
    filter_by_type,
    find_executable,
    get_error_messages,
    get_speech_durations,
    require_dependency,
    run_agent,
    segment_files,
)
from snap_agent import ConfigError, Error, Gap, Start, Summary
from snap_agent.app.config.settings import load_settings
from snap_agent.pipeline.items import Ended, Speech

SIPP_SAMPLE = Path("/usr/share/sip-tester/g711a.pcap")
REVERSE = (CALLEE, CALLER)
CALLER_SYNTHETIC = {("c1", "caller"): "synthetic"}
NOISE = [np.random.default_rng(seed).bytes(170) for seed in range(100)]


def count_tshark_losses(path):
    """Return the lost packet count of each stream, by its source endpoint."""
    options = ["-q", "-n", "-o", "rtp.heuristic_rtp:TRUE", "-z", "rtp,streams"]
    table = subprocess.run(
        [find_executable("tshark"), "-r", path, *options], capture_output=True, text=True
    )
    rows = re.findall(r"([\d.]+) +(\d+) +[\d.]+ +\d+ 0x\w+ .*? (\d+) \(", table.stdout)
    return {f"{host}:{port}": int(lost) for host, port, lost in rows}


def assert_same_speech(actual_items, expected_items):
    expected = concatenate_speech(expected_items)
    assert len(expected)
    np.testing.assert_array_equal(concatenate_speech(actual_items), expected)


def get_gaps(items):
    return [(gap.start_s, gap.end_s, gap.reason) for gap in filter_by_type(items, Gap)]


@pytest.mark.slow
def test_sipp_sample():
    require_dependency(SIPP_SAMPLE.exists(), "Debian's sip-tester")
    [ended] = filter_by_type(segment_files(SIPP_SAMPLE), Ended)
    assert ended.audio_samples / 16_000 == pytest.approx(7, abs=0.1)
    assert {ended.origin.track: ended.lost_packets} == count_tshark_losses(SIPP_SAMPLE)


@pytest.mark.slow
def test_lost_packets_agree_with_tshark(segment_capture, mulaw, tmp_path):
    rng = np.random.default_rng(0)

    def drop_payloads(fraction):
        return [
            None if 5 < index < 240 and rng.random() < fraction else payload
            for index, payload in enumerate(mulaw)
        ]

    items = segment_capture(
        build_rtp_stream(drop_payloads(0.05), first_sequence=65_500)
        + build_rtp_stream(drop_payloads(0.2), REVERSE, ssrc=2)
    )
    actual = {ended.origin.track: ended.lost_packets for ended in filter_by_type(items, Ended)}
    assert actual == count_tshark_losses(tmp_path / "a.pcap")
    assert min(actual.values()) > 5
    assert len({ended.origin.call_id for ended in filter_by_type(items, Ended)}) == 1


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("hosts", [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")])
def test_every_link_type_and_ip_version(segment_capture, mulaw, link, hosts):
    endpoints = (hosts[0], 4000), (hosts[1], 5000)
    packets = build_call_setup(endpoints) + build_rtp_stream(mulaw, endpoints)
    items = segment_capture(packets, link=LINKS[link], byte_order=">")
    assert get_speech_durations(items).keys() == {"caller"}
    assert_same_speech(items, segment_capture(build_rtp_stream(mulaw)))


@pytest.mark.parametrize("file_format", ["pcapng", "nsecpcap", "modpcap"])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_every_file_format(segment_capture, mulaw, tmp_path, file_format, compress):
    expected = segment_capture(build_rtp_stream(mulaw, start_s=0.25))
    command = [find_executable("editcap"), "-F", file_format, tmp_path / "a.pcap", "-"]
    (tmp_path / "b").write_bytes(compress(subprocess.check_output(command)))
    items = segment_files(tmp_path / "b")
    assert items[0].origin.began == expected[0].origin.began == "2023-11-14T22:13:20.250Z"
    assert_same_speech(items, expected)


@pytest.mark.parametrize("byte_order", "<>")
def test_modified_pcap_header(get_verdicts, loud_pcmu, byte_order):
    packets = build_exchange() + build_rtp_stream(loud_pcmu)
    assert get_verdicts(packets, byte_order=byte_order, is_modified=True) == CALLER_SYNTHETIC


def test_duplicates_from_a_mirror_port_are_dropped(segment_capture, mulaw):
    packets = build_rtp_stream(mulaw)
    assert_same_speech(segment_capture(2 * packets), segment_capture(packets))


def split_into_tcp_segments(message):
    endpoints = (CALLER[0], 40_000), (CALLEE[0], 5060)
    ranges = [(0, 60), (120, 999), (0, 60), (60, 120)]
    return [(0, build_tcp_packet(*endpoints, (a - 99) % 2**32, message[a:b])) for a, b in ranges]


def split_into_fragments(message):
    body = build_sip_packet(message)[1][20:]
    fragments = (body[96:], 96 // 8), (body[:96], 0x2000)
    return [(0, build_ip_packet(CALLER[0], CALLEE[0], 17, *fragment)) for fragment in fragments]


@pytest.mark.parametrize(
    "build_packets",
    [lambda message: [build_sip_packet(message)], split_into_tcp_segments, split_into_fragments],
)
def test_sip_names_the_call_and_its_dynamic_types(segment_capture, mulaw, build_packets):
    invite = build_packets(build_sip_message(INVITE, CALLER, "97 PCMU/8000"))
    media = build_rtp_stream(mulaw, start_s=1, payload_type=97)
    media += build_rtp_stream([b"\xff" * 160] * 50, REVERSE, 3, 97, ssrc=2)
    answer = build_sip_packet(build_sip_message(OK, CALLEE))
    items = segment_capture([*invite, answer, *media, *build_bye(6)])
    origins = [ended.origin for ended in filter_by_type(items, Ended)]
    assert [(o.call_id, o.caller, o.callee, o.track) for o in origins] == [
        ("c1", "+1555", "200", track) for track in ("caller", "callee")
    ]
    assert get_speech_durations(items)["caller"] > 4
    assert get_error_messages(items) == []


def test_party_keeps_its_track_through_hold_new_ports_and_a_new_codec(segment_capture, mulaw):
    moved = (CALLER[0], 4002), (CALLEE[0], 5002)
    items = segment_capture(
        build_call_setup(encodings="96 L16/8000")
        + build_rtp_stream([bytes(320)] * 100, payload_type=96)
        + build_rtp_stream(mulaw, start_s=100, first_sequence=100)  # timestamps paused on hold
        + build_call_setup(moved, 106, encodings="96 PCMU/8000")
        + build_rtp_stream(mulaw, moved, 106, 96, ssrc=9)
    )
    assert len(filter_by_type(items, Start)) == 1
    assert filter_by_type(items, Gap | Error) == []
    blocks = [speech.block for speech in filter_by_type(items, Speech)]
    assert 100 < blocks[0].start_sample / 16_000 < 100.5
    assert 110 < blocks[-1].end_sample / 16_000 <= 111


def test_next_call_on_the_same_ports_is_separate(segment_capture, mulaw):
    first = build_call_setup() + build_rtp_stream(mulaw) + build_bye(5.1)
    second = build_call_setup(time_s=5.2, call_id="c2") + build_rtp_stream(mulaw, start_s=5.3)
    endings = filter_by_type(segment_capture(first + second), Ended)
    assert [(e.origin.call_id, e.audio_samples) for e in endings] == [
        ("c1", 80_000),
        ("c2", 80_000),
    ]


@pytest.mark.parametrize(
    ("packets", "options", "expected_message"),
    [
        (build_call_setup(profile="RTP/SAVP") + build_rtp_stream(NOISE), {}, "100 RTP.*encrypted"),
        (build_rtp_stream(NOISE), {}, "100 RTP.*encrypted"),
        (build_rtp_stream([p[:30] for p in NOISE], payload_type=18), {}, "100 RTP.*encrypted"),
        (build_rtp_stream(NOISE), {"snapshot_bytes": 96}, "100 RTP.*cut off"),
        (build_rtp_stream(NOISE), {"snapshot_bytes": 54}, "100 RTP.*cut off"),
        (build_rtp_stream(NOISE), {"snapshot_bytes": 48}, "100 frame.*truncated"),
        (
            build_call_setup(encodings="96 EVS/16000") + build_rtp_stream(NOISE, payload_type=96),
            {},
            "100 RTP.*EVS/16000",
        ),
        (build_rtp_stream(NOISE, payload_type=96, ticks=960), {}, "100 RTP.*--rtp-codec 96="),
        ([(n, build_udp_packet(CALLER, CALLEE, p)) for n, p in enumerate(NOISE)], {}, "no RTP"),
    ],
)
def test_undecodable_stream_is_an_error(segment_capture, packets, options, expected_message):
    [error] = segment_capture(packets, **options)
    assert re.search(expected_message, error.message)


@pytest.mark.parametrize("ssrc", [1, 2])
def test_undecodable_part_of_a_track_makes_it_incomplete(capture_detector, quiet_pcmu, ssrc):
    packets = build_call_setup(encodings="96 EVS/16000") + build_rtp_stream(quiet_pcmu)
    packets += build_rtp_stream(NOISE, start_s=4, payload_type=96, ssrc=ssrc, first_sequence=200)
    events = list(capture_detector.scan(build_pcap(packets)))
    assert [summary.verdict for summary in filter_by_type(events, Summary)] == ["incomplete"]
    assert len(get_error_messages(events)) == 1


def test_truncated_pcap_marks_stream_truncated(mulaw, tmp_path):
    (tmp_path / "a.pcap").write_bytes(build_pcap(build_rtp_stream(mulaw))[:-7])
    assert filter_by_type(segment_files(tmp_path / "a.pcap"), Ended)[0].is_truncated


@pytest.mark.parametrize("has_sip", [True, False])
@pytest.mark.parametrize("lost_s", [20, 62, 700, 1400])  # the sequence number wraps at 1,311 s
def test_long_loss_is_a_gap(capture_detector, quiet_pcmu, lost_s, has_sip):
    resumed = build_rtp_stream(quiet_pcmu, start_s=4 + lost_s, first_sequence=200 + 50 * lost_s)
    packets = build_exchange() * has_sip + build_rtp_stream(quiet_pcmu) + resumed
    events = list(capture_detector.scan(build_pcap(packets)))
    [(start_s, end_s, reason)] = get_gaps(events)
    assert (end_s - start_s, reason) == (pytest.approx(lost_s), "packet loss")
    summary = filter_by_type(events, Summary)[-1]
    assert (summary.verdict, summary.lost_packets) == ("incomplete", 50 * lost_s)


def test_new_sequence_base_is_not_a_gap(segment_capture, quiet_pcmu):
    restarted = build_rtp_stream(quiet_pcmu, start_s=4, first_sequence=20_000)
    items = segment_capture(build_exchange() + build_rtp_stream(quiet_pcmu) + restarted)
    assert get_gaps(items) == []
    assert filter_by_type(items, Ended)[0].audio_samples == 8 * 16_000


def test_loss_is_a_gap_although_the_capture_clock_stands_still(segment_capture, quiet_pcmu):
    packets = build_rtp_stream(quiet_pcmu[:100] + [None] * 50 + quiet_pcmu[100:])
    assert get_gaps(segment_capture([(0, packet) for _, packet in packets])) == [
        (2, 3, "packet loss")
    ]


def test_times_follow_the_capture_clock(capture_detector, loud_pcmu):
    packets = build_rtp_stream([b"\xff" * 160] * 500 + loud_pcmu)
    content = build_pcap(build_exchange() + [(1.5 * time_s, packet) for time_s, packet in packets])
    [summary] = filter_by_type(list(capture_detector.scan(content)), Summary)
    assert summary.spans[0][0] == pytest.approx(15, abs=0.6)


@pytest.mark.parametrize(
    ("payload_type", "payload"),
    [(126, b"\0"), (126, b""), (20, b"keep-alive, 22 bytes.."), (13, b"@")],
)
def test_keepalive_is_neither_an_error_nor_a_gap(segment_capture, loud_opus, payload_type, payload):
    packets, sequence = build_exchange(OPUS), 0
    for index, frame in enumerate(loud_opus):
        for entry in [(payload, payload_type)] * (index % 50 == 0) + [(frame, 111)]:
            datagram = build_rtp_packet(sequence := sequence + 1, 960 * index, *entry)
            packets.append((index / 50, build_udp_packet(CALLER, CALLEE, datagram)))
    items = segment_capture(packets)
    assert filter_by_type(items, Gap | Error) == []
    assert_same_speech(
        items, segment_capture(build_rtp_stream(loud_opus, payload_type=111, ticks=960))
    )


def test_opus_without_sdp_is_detected(get_verdicts, loud_opus):
    verdicts = get_verdicts(build_rtp_stream(loud_opus, payload_type=111, ticks=960))
    assert list(verdicts.values()) == ["synthetic"]


@pytest.mark.parametrize("lost_indices", [(), (50, 90, 91)])
@pytest.mark.parametrize(("codec", "payload_type", "ticks"), [("opus", 111, 960), ("pcmu", 0, 160)])
def test_redundant_audio_replaces_lost_packets(
    request, segment_capture, codec, payload_type, ticks, lost_indices
):
    frames, payloads = request.getfixturevalue(f"loud_{codec}"), []
    for index, frame in enumerate(frames):
        previous = frames[max(0, index - 2) : index]
        headers = b"".join(
            struct.pack(
                "!I", (128 + payload_type) << 24 | (len(previous) - n) * ticks << 10 | len(p)
            )
            for n, p in enumerate(previous)
        )
        payload = headers + bytes([payload_type]) + b"".join(previous) + frame
        payloads.append(None if index in lost_indices else payload)
    signalling = build_exchange(OPUS + "a=rtpmap:63 RED/48000/2\r\n")
    items = segment_capture(signalling + build_rtp_stream(payloads, payload_type=63, ticks=ticks))
    assert filter_by_type(items, Gap | Error) == []
    plain = build_rtp_stream(frames, payload_type=payload_type, ticks=ticks)
    assert_same_speech(items, segment_capture(signalling + plain))


@pytest.mark.slow
def test_live_capture_on_stdin(stub_model_path, loud_pcmu):
    arguments = "--input", "-", "--model", stub_model_path
    with Daemon(*arguments, stdin=subprocess.PIPE) as agent, agent.process.stdin as pipe:
        pipe.write(build_pcap(build_call_setup() + build_rtp_stream(loud_pcmu) + build_bye(4)))
        pipe.flush()
        [summary] = agent.wait_for("summary")  # while the pipe is still open
    assert (summary["caller"], summary["verdict"]) == ("+1555", "synthetic")


@pytest.mark.parametrize("rtp_codec", ["pcmu", "96=opus, 97=PCMU/8000", "97=pcmu,opus"])
def test_rtp_codec_names_a_type_without_sdp(capture_detector, loud_pcmu, rtp_codec):
    content = build_pcap(build_rtp_stream(loud_pcmu, payload_type=97))
    [summary] = capture_detector.score_file(content, rtp_codec=rtp_codec)
    assert (summary.verdict, summary.audio_s) == ("synthetic", 4)


def test_sdp_overrides_rtp_codec(capture_detector, loud_pcmu):
    packets = build_call_setup(encodings="97 PCMU/8000") + build_rtp_stream(
        loud_pcmu, payload_type=97
    )
    [summary] = capture_detector.score_file(build_pcap(packets), rtp_codec="g729")
    assert (summary.verdict, summary.audio_s) == ("synthetic", 4)


@pytest.mark.parametrize("rtp_codec", ["silk", "l16", "200=opus", "x=opus", "opus/fast", "opus,"])
def test_invalid_rtp_codec_is_rejected(capture_detector, rtp_codec):
    with pytest.raises(ConfigError, match="rtp_codec has the entry"):
        load_settings(None, {"rtp_codec": rtp_codec})
    with pytest.raises(ConfigError, match="rtp_codec has the entry"):
        capture_detector.scan(b"", rtp_codec=rtp_codec)


@pytest.mark.slow
def test_rtp_codec_flag_does_not_recall_a_result_stored_without_it(
    stub_model_path, loud_pcmu, quiet_pcmu, tmp_path
):
    packets = build_rtp_stream(quiet_pcmu) + build_rtp_stream(loud_pcmu, REVERSE, payload_type=97)
    (tmp_path / "a.pcap").write_bytes(build_pcap(packets))
    arguments = (
        "--input",
        tmp_path / "a.pcap",
        "--model",
        stub_model_path,
        "--history",
        tmp_path / "h.db",
    )
    assert len(filter_by_name(run_agent(*arguments).events, "error")) == 1
    result = run_agent(*arguments, "--rtp-codec", "pcmu")
    verdicts = [summary["verdict"] for summary in filter_by_name(result.events, "summary")]
    assert (result.returncode, verdicts) == (0, ["not_detected", "synthetic"])
