"""Each telephony codec decodes to the same samples as ffmpeg or sox, from files and packets."""

import ctypes
import subprocess
from ctypes.util import find_library

import av
import numpy as np
import pytest

from helpers.captures import (
    CALLEE,
    CALLER,
    build_call_setup,
    build_pcap,
    build_rtp_stream,
    build_udp_packet,
)
from helpers.support import (
    build_rtp_packet,
    filter_by_type,
    find_executable,
    get_error_messages,
    get_speech_durations,
    require_dependency,
    run_ffmpeg,
    segment_files,
    split_chunks,
    write_wav,
)
from snap_agent import Gap
from snap_agent.audio.depacketize import AMR_BITS, AMR_WB_BITS
from snap_agent.audio.payload_decoder import PayloadDecoder, PayloadFormat
from snap_agent.audio.reader import read_file
from snap_agent.pipeline.items import Speech
from snap_exporter.data.augmentation.codecs import convert_to_pcm16, encode_g729_frames


def decode_with_ffmpeg(file, options=""):
    command = [find_executable("ffmpeg"), "-v", "quiet", *options.split(), "-i", file]
    command += ["-f", "f32le", "-"]
    return np.frombuffer(subprocess.check_output(command, stdin=subprocess.DEVNULL), np.float32)


def decode_file(file):
    return np.concatenate([chunk.samples[:, 0] for chunk in read_file(file)])


def decode_packets(name, payloads, rate=None):
    decoder = PayloadDecoder(PayloadFormat.from_name(name, rate).resolve_frame_mode(payloads[0]))
    return np.concatenate(
        [decoder.decode(decoder.extract_speech_frames(payload))[:, 0] for payload in payloads]
    )


def assert_same_samples(expected, *actuals):
    assert expected.std() > 0.003
    for actual in actuals:
        np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.fixture(scope="module")
def g729(genuine):
    require_dependency(find_library("bcg729"), "Debian's libbcg729-0")
    return lambda **options: encode_g729_frames(
        convert_to_pcm16(np.pad(genuine[:96_000], 24_000), 8000), **options
    )


def test_g729(g729, tmp_path):
    content = b"".join(g729())
    (tmp_path / "a.g729").write_bytes(content)
    expected = decode_with_ffmpeg(tmp_path / "a.g729", "-f g729")
    assert_same_samples(
        expected,
        decode_file(tmp_path / "a.g729"),
        decode_packets("G729", split_chunks(content, 20)),
    )


def test_g729_sid_frames_cause_no_gap(g729, tmp_path):
    frames = g729(enable_dtx=True)
    assert {len(frame) for frame in frames} == {0, 2, 10}
    sent = []
    for n, pair in enumerate(split_chunks(frames, 2)):
        for offset, payload in enumerate([b"".join(pair)] if len(pair[0]) == 10 else pair):
            if payload:
                sent.append(
                    (n / 50, build_rtp_packet(len(sent), 160 * n + 80 * offset, payload, 18))
                )
    (tmp_path / "a.pcap").write_bytes(
        build_pcap((time_s, build_udp_packet(CALLER, CALLEE, rtp)) for time_s, rtp in sent)
    )
    items = segment_files(tmp_path / "a.pcap")
    assert (get_error_messages(items), filter_by_type(items, Gap)) == ([], [])
    assert 1.4 < filter_by_type(items, Speech)[0].block.start_sample / 16_000 < 2
    assert max(get_speech_durations(items).values()) > 4.5


def test_g723(genuine_wav, tmp_path):
    file = run_ffmpeg(genuine_wav, tmp_path / "a.g723", "-t 4 -ar 8000 -c:a g723_1 -f g723_1")
    packets = split_chunks(file.read_bytes(), 48)
    assert_same_samples(
        decode_with_ffmpeg(file, "-f g723_1"), decode_file(file), decode_packets("G723", packets)
    )


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
@pytest.mark.parametrize(("order", "name"), [("g726le", "G726"), ("g726", "AAL2-G726")])
@pytest.mark.parametrize("speech", ["genuine", "synthetic"])
def test_g726_bit_rate_and_order_are_detected(request, tmp_path, bits, order, name, speech):
    wav = write_wav(
        tmp_path / "a.wav", np.pad(request.getfixturevalue(speech)[:64_000], (90_000, 0))
    )
    file = run_ffmpeg(
        wav, tmp_path / "a.g726", f"-ar 8000 -c:a {order} -b:a {8 * bits}k -f {order}"
    )
    content = file.read_bytes()[: file.stat().st_size // (20 * bits) * 20 * bits]
    file.write_bytes(content)
    actuals = (
        decode_file(file),
        decode_packets(f"{name}-{8 * bits}", split_chunks(content, 20 * bits)),
    )
    assert_same_samples(decode_with_ffmpeg(file, f"-f {order} -code_size {bits}"), *actuals)


@pytest.mark.parametrize(("mode", "size"), [(20, 38), (30, 50)])
def test_ilbc(tmp_path, mode, size):
    """No encoder is available, so the frames are random."""
    rng = np.random.default_rng(0)
    frames = [rng.bytes(size - 1) + b"\0" for _ in range(40)]
    (tmp_path / "a.lbc").write_bytes(b"".join([f"#!iLBC{mode}\n".encode(), *frames]))
    actuals = (
        decode_file(tmp_path / "a.lbc"),
        decode_packets("iLBC", split_chunks(b"".join(frames), 2 * size)),
    )
    assert_same_samples(decode_with_ffmpeg(tmp_path / "a.lbc"), *actuals)


@pytest.mark.parametrize("rate", [8000, 16_000])
def test_speex(genuine_wav, tmp_path, rate):
    file = run_ffmpeg(genuine_wav, tmp_path / "a.spx", f"-t 4 -ar {rate} -c:a libspeex")
    with av.open(file) as container:
        packets = [bytes(packet) for packet in container.demux() if packet.size]
    expected = decode_with_ffmpeg(file, "-c:a speex")[: 3 * rate]
    assert_same_samples(
        expected, decode_file(file)[: 3 * rate], decode_packets("speex", packets, rate)[: 3 * rate]
    )


def test_vox(genuine_wav, tmp_path):
    subprocess.run(
        [find_executable("sox"), genuine_wav, "-r8000", file := tmp_path / "a.vox"], check=True
    )
    decoded = subprocess.check_output(["sox", "-r8000", file, "-tf32", "-"])
    assert_same_samples(np.frombuffer(decoded, np.float32), decode_file(file))


def encode_amr_wb(samples):
    require_dependency(find_library("vo-amrwbenc"), "Debian's libvo-amrwbenc0")
    library = ctypes.CDLL(find_library("vo-amrwbenc"))
    library.E_IF_init.restype = ctypes.c_void_p
    encoder, frame = ctypes.c_void_p(library.E_IF_init()), ctypes.create_string_buffer(64)
    for n, pcm in enumerate(convert_to_pcm16(samples, 16_000).reshape(-1, 320)):
        size = library.E_IF_encode(encoder, n % 9, pcm.tobytes(), frame, 0)
        yield frame.raw[:size]


def encode_amr(samples):
    require_dependency(find_library("opencore-amrnb"), "Debian's libopencore-amrnb0")
    library = ctypes.CDLL(find_library("opencore-amrnb"))
    library.Encoder_Interface_init.restype = ctypes.c_void_p
    encoder, frame = (
        ctypes.c_void_p(library.Encoder_Interface_init(0)),
        ctypes.create_string_buffer(64),
    )
    for n, pcm in enumerate(convert_to_pcm16(samples, 8000).reshape(-1, 160)):
        size = library.Encoder_Interface_Encode(encoder, n % 8, pcm.tobytes(), frame, 0)
        yield frame.raw[:size]


def build_amr_payload(frames, frame_bits, is_aligned):
    fields = ["1111"]
    fields += [f"{n + 1 < len(frames):b}{frame[0] >> 3:04b}1" for n, frame in enumerate(frames)]
    for frame in frames:
        fields.append("".join(f"{byte:08b}" for byte in frame[1:])[: frame_bits[frame[0] >> 3]])
    bits = "".join(field + "0" * (-len(field) % 8 * is_aligned) for field in fields)
    bits += "0" * (-len(bits) % 8)
    return int(bits, 2).to_bytes(len(bits) // 8)


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize("frames_per_packet", [1, 3])
@pytest.mark.parametrize(
    ("name", "encode", "bits"),
    [("AMR", encode_amr, AMR_BITS), ("AMR-WB", encode_amr_wb, AMR_WB_BITS)],
)
def test_amr_in_every_mode(genuine, tmp_path, name, encode, bits, is_aligned, frames_per_packet):
    frames = list(encode(genuine[:48_000]))
    (file := tmp_path / "a.amr").write_bytes(b"".join([f"#!{name}\n".encode(), *frames]))
    payloads = [
        build_amr_payload(group, bits, is_aligned)
        for group in split_chunks(frames, frames_per_packet)
    ]
    assert_same_samples(decode_with_ffmpeg(file), decode_file(file), decode_packets(name, payloads))


@pytest.mark.parametrize("is_aligned", [False, True])
@pytest.mark.parametrize(
    ("codec", "encode", "bits", "ticks"),
    [("amr_nb", encode_amr, AMR_BITS, 160), ("amr_wb", encode_amr_wb, AMR_WB_BITS, 320)],
)
def test_amr_without_sdp_is_detected(genuine, tmp_path, codec, encode, bits, ticks, is_aligned):
    payloads = [build_amr_payload([frame], bits, is_aligned) for frame in encode(genuine[:48_000])]
    packets = build_rtp_stream(payloads, payload_type=104, ticks=ticks)
    (tmp_path / "a.pcap").write_bytes(build_pcap(packets))
    items = segment_files(tmp_path / "a.pcap")
    assert (items[0].codec, items[-1].audio_samples) == (codec, 48_000)


def test_codec_named_by_the_sdp(genuine, tmp_path):
    payloads = [
        build_amr_payload([frame], AMR_WB_BITS, False) for frame in encode_amr_wb(genuine[:96_000])
    ]
    packets = build_call_setup(encodings="104 AMR-WB/16000/1") + build_rtp_stream(
        payloads, payload_type=104, ticks=320
    )
    (tmp_path / "a.pcap").write_bytes(build_pcap(packets))
    assert get_speech_durations(segment_files(tmp_path / "a.pcap"))["caller"] > 4.5


@pytest.mark.parametrize("bits", [2, 3, 4, 5])
def test_g726_with_leading_noise_is_not_detected_as_srtp(genuine, tmp_path, bits):
    noise = np.random.default_rng(0).normal(0, 0.01, 16_000)
    wav = write_wav(tmp_path / "a.wav", np.append(noise, genuine[:63_999]))
    file = run_ffmpeg(wav, tmp_path / "a.g726", f"-ar 8000 -c:a g726le -b:a {8 * bits}k -f g726le")
    media = build_rtp_stream(split_chunks(file.read_bytes(), 20 * bits)[:240], payload_type=96)
    (tmp_path / "a.pcap").write_bytes(
        build_pcap(build_call_setup(encodings=f"96 G726-{8 * bits}/8000") + media)
    )
    items = segment_files(tmp_path / "a.pcap")
    assert (get_error_messages(items), get_speech_durations(items)["caller"] > 2.5) == ([], True)
