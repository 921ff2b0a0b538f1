"""For random dialogs and encapsulations, scored + lost + reported packets = packets written."""

import re
from collections import Counter
from io import BytesIO
from random import Random

import pytest

from helpers.captures import (
    FRAMES,
    PCMU,
    build_ethernet_frame,
    build_exchange,
    build_ip_packet,
    build_pcap,
    build_request,
    build_response,
    build_sdp,
    build_udp_packet,
)
from helpers.encapsulations import (
    IPV4_HOSTS,
    IPV6_HOSTS,
    LINK_ENCAPSULATIONS,
    TUNNELS,
    encapsulate_packet,
    frame_packet,
)
from helpers.support import build_rtp_packet, filter_by_type, get_error_messages
from snap_agent.pipeline.items import Ended
from snap_agent.pipeline.segmentation.segmenter import SegmenterFactory
from snap_agent.sources.captures.calls import read_capture

SLOW = pytest.mark.slow
PACKET_SAMPLES = 320  # 20 ms at 16 kHz
AUDIO = "m=audio {port} RTP/AVP 0 97 98\r\na=rtpmap:97 PCMU/8000\r\na=rtpmap:98 EVS/16000\r\n"
SRTP = PCMU.replace("AVP", "SAVP")
VIDEO = "m=video {port} RTP/AVP 96\r\na=rtpmap:96 VP8/90000\r\n"
T38 = "m=image {port} udptl t38\r\n"
OFFERS_AND_ANSWERS = [
    (AUDIO, AUDIO),
    (AUDIO + VIDEO, AUDIO),
    (VIDEO + AUDIO, VIDEO + AUDIO),
    (SRTP + AUDIO, "m=audio 0 RTP/SAVP 0\r\n" + AUDIO),
]
OPAQUE_ENCAPSULATIONS = [
    lambda packet: build_ethernet_frame(b"\x88\xe5", bytes(len(packet))),  # MACsec
    lambda packet: frame_packet(build_ip_packet(*IPV4_HOSTS, 50, bytes(len(packet)))),  # ESP
]


class RandomCapture:
    """A capture of concurrent calls, and how many audio packets should end in each category."""

    def __init__(self, seed, payloads):
        self.rng, self.payloads = Random(seed), payloads
        self.frames, self.expected, self.undecodable_count = [], Counter(), 0
        for index in range(self.rng.randint(1, 3)):
            self.add_call(index)

    def choose_encapsulation(self):
        rng = self.rng
        tunnels = [
            (rng.choice(list(TUNNELS)), rng.choice([IPV4_HOSTS, IPV6_HOSTS]))
            for _ in range(rng.randint(0, 3))
        ]
        link_name = rng.choice(list(LINK_ENCAPSULATIONS))
        return lambda packet: encapsulate_packet(packet, link_name, tunnels)

    def add_call(self, index):
        rng, call_id = self.rng, f"c{index}"
        prefix = rng.choice(["192.0.2.", "2001:db8::"])
        endpoints = (f"{prefix}1{index}", 4000 + 10 * index), (f"{prefix}2", 5000 + 10 * index)
        dialog = rng.choice(["none", "early offer", "late offer", "fork", "nat", "srtp"])
        signalling = self.build_dialog(dialog, endpoints, call_id)
        if dialog not in ("none", "srtp"):
            time_s, method = rng.uniform(1, 2), rng.choice(["INVITE", "UPDATE"])
            fields = {"call_id": call_id, "cseq": 9}
            offer = build_sdp(endpoints[0], rng.choice([T38, SRTP, VIDEO]))
            signalling += [
                build_request(method, offer, time_s, **fields),
                build_response(488, "", time_s + 0.3, method=method, **fields),
            ][: rng.choice([0, 2])]
        encapsulate = self.choose_encapsulation()
        self.frames += [(time_s, encapsulate(packet)) for time_s, packet in signalling]
        for direction in endpoints, endpoints[::-1]:
            self.add_stream(direction, dialog)

    def build_dialog(self, dialog, endpoints, call_id):
        offer, answer = (SRTP, SRTP) if dialog == "srtp" else self.rng.choice(OFFERS_AND_ANSWERS)
        hosts = endpoints[0][0], endpoints[1][0]
        exchange = build_exchange(offer, answer, endpoints, call_id=call_id)
        if dialog == "late offer":
            return [
                build_request("INVITE", "", 0, hosts, call_id=call_id),
                build_response(
                    200, build_sdp(endpoints[1], offer), 0, hosts[::-1], call_id=call_id
                ),
                build_request("ACK", build_sdp(endpoints[0], answer), 0, hosts, call_id=call_id),
            ]
        if dialog == "fork":
            return [exchange[0], build_response(486, call_id=call_id, tags=("1", "x")), exchange[1]]
        if dialog == "nat":
            caller, callee = ("10.0.0.1", 9000), ("10.0.0.2", endpoints[1][1])
            return [
                build_request("INVITE", build_sdp(caller, offer), 0, hosts, call_id=call_id),
                build_response(200, build_sdp(callee, answer), 0, hosts[::-1], call_id=call_id),
            ]
        return [] if dialog == "none" else exchange

    def add_stream(self, endpoints, dialog):
        """The stream alternates decodable runs with losses, pauses and undecodable runs."""
        rng, ssrc = self.rng, self.rng.getrandbits(32)
        is_opaque = rng.random() < 0.15
        encapsulate = (
            rng.choice(OPAQUE_ENCAPSULATIONS) if is_opaque else self.choose_encapsulation()
        )
        sequence, first_timestamp, slot = rng.choice([0, 65_500, 32_700]), rng.getrandbits(32), 0
        is_reported = is_opaque or dialog == "srtp"
        interruptions = ["pause", "keep-alive"] + ["loss", "long loss", "codec"] * (not is_reported)
        runs = ["audio"]
        for _ in range(rng.randint(0, 3)):
            runs += [rng.choice(interruptions), "audio"]
        for run in runs:
            count = {"long loss": 3100, "keep-alive": 1}.get(run) or rng.randint(12, 40)
            payload_type = {"codec": 98, "keep-alive": 126}.get(run, 0)
            if run == "audio" and dialog not in ("none", "srtp"):
                payload_type = rng.choice([0, 97])
            if run.endswith("loss"):
                self.expected["lost"] += count
            elif run != "pause":
                is_audio = run != "keep-alive"
                self.expected["reported" if is_reported or run == "codec" else "scored"] += (
                    count * (is_audio or is_opaque)
                )
                for index in range(count):
                    payload = rng.choice(self.payloads) if is_audio else b"\0"
                    timestamp = first_timestamp + 160 * (slot + index)
                    rtp = build_rtp_packet(sequence + index, timestamp, payload, payload_type, ssrc)
                    frame = encapsulate(build_udp_packet(*endpoints, rtp))
                    time_s = (
                        0.5 + (slot + index) / 50 + rng.uniform(0, 0.05) * (0 < index < count - 4)
                    )
                    self.frames += [(time_s, frame)] * (1 + (not is_opaque and rng.random() < 0.1))
            self.undecodable_count += count * (run == "codec")
            sequence += count * (run != "pause")
            slot += count


@pytest.mark.parametrize(
    "seed", [*range(10), *(pytest.param(n, marks=SLOW) for n in range(10, 60))]
)
def test_every_rtp_packet_is_scored_lost_or_reported(quiet_pcmu, seed):
    capture, scored_samples = RandomCapture(seed, quiet_pcmu), []
    factory = SegmenterFactory(
        32_000, lambda origin, start, samples: scored_samples.append(len(samples))
    )
    content = BytesIO(build_pcap(capture.frames, FRAMES))
    items = list(read_capture(content.read, "a.pcap", factory, idle_s=15))
    counts = [
        re.search(r"(\d+) (RTP packet|frame)\(s\)", text) for text in get_error_messages(items)
    ]
    endings = filter_by_type(items, Ended)
    actual = Counter(
        scored=round(sum(scored_samples) / PACKET_SAMPLES),
        lost=sum(ended.lost_packets for ended in endings),
        reported=sum(int(match[1]) for match in counts),
    )
    assert actual == capture.expected, get_error_messages(items)
    # A gap covers each lost packet, and each undecodable one between packets that were scored.
    gap_count = round(sum(ended.lost_samples for ended in endings) / PACKET_SAMPLES)
    assert gap_count == capture.expected["lost"] + capture.undecodable_count
