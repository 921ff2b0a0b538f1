"""SDP offer and answer, NAT, forks and SIPREC decide which call and party a flow belongs to."""

import pytest

from helpers.captures import (
    CALLEE,
    CALLER,
    OPUS,
    PCMU,
    build_exchange,
    build_request,
    build_response,
    build_rtp_stream,
    build_sdp,
)
from helpers.support import filter_by_type, get_error_messages
from snap_agent.pipeline.items import Ended

REVERSE = (CALLEE, CALLER)
CALLER_SYNTHETIC = {("c1", "caller"): "synthetic"}
CALLEE_SYNTHETIC = {("c1", "callee"): "synthetic"}
# Unlike Opus, this type cannot be detected, so a verdict shows that the SDP was applied.
DYNAMIC_PCMU = "m=audio {port} RTP/AVP 97\r\na=rtpmap:97 PCMU/8000\r\n"
SRTP = "m=audio {port} RTP/SAVP 0\r\na=crypto:1 AES_CM_128_HMAC_SHA1_80 inline:AAAA\r\n"
T38 = "m=image {port} udptl t38\r\n"
VIDEO = "m=video {port} RTP/AVP 96\r\na=rtpmap:96 VP8/90000\r\n"
PRIVATE, PUBLIC = ("192.168.1.7", 4000), ("203.0.113.9", 61_000)


@pytest.mark.parametrize("status", [488, 491, 200, None])
@pytest.mark.parametrize("method", ["INVITE", "UPDATE"])
def test_audio_after_a_t38_offer_is_scored(get_verdicts, quiet_pcmu, loud_pcmu, method, status):
    packets = [
        *build_exchange(DYNAMIC_PCMU),
        build_request(method, build_sdp(CALLER, T38), 3.9, cseq=2),
    ]
    if status:
        body = build_sdp(CALLEE, T38) if status == 200 else ""
        packets.append(build_response(status, body, 3.95, cseq=2, method=method))
    media = build_rtp_stream(quiet_pcmu + loud_pcmu, REVERSE, payload_type=97)
    assert get_verdicts(packets + media) == CALLEE_SYNTHETIC


@pytest.mark.parametrize("offer", [SRTP, DYNAMIC_PCMU.replace("PCMU/8000", "EVS/16000")])
@pytest.mark.parametrize("tags", [("1", "2"), ("2", "1")], ids=["from caller", "from callee"])
def test_refused_offer_leaves_the_session_unchanged(
    get_verdicts, quiet_pcmu, loud_pcmu, offer, tags
):
    offerer, answerer = (CALLER, CALLEE) if tags[0] == "1" else REVERSE
    rejection = [
        build_request("INVITE", build_sdp(offerer, offer), 1, cseq=2, tags=tags),
        build_response(488, build_sdp(answerer, offer), 3, cseq=2, tags=tags),
    ]
    media = build_rtp_stream(quiet_pcmu + loud_pcmu, payload_type=97)
    assert get_verdicts(build_exchange(DYNAMIC_PCMU) + rejection + media) == CALLER_SYNTHETIC


@pytest.mark.parametrize("answer", [PCMU, PCMU + VIDEO, PCMU + VIDEO.replace("{port}", "0")])
@pytest.mark.parametrize("offer", [PCMU + VIDEO, VIDEO + PCMU])
def test_bundled_video_does_not_hide_audio(get_verdicts, quiet_pcmu, loud_pcmu, offer, answer):
    video = build_rtp_stream([bytes(range(250))] * 99, REVERSE, payload_type=96, ssrc=3)
    audio = build_rtp_stream(quiet_pcmu) + build_rtp_stream(loud_pcmu, REVERSE, ssrc=2)
    expected = {("c1", "caller"): "not_detected"} | CALLEE_SYNTHETIC
    assert get_verdicts(build_exchange(offer, answer) + audio + video) == expected


@pytest.mark.parametrize(
    ("offer", "answer"),
    [
        (PCMU + SRTP, PCMU + "m=audio 0 RTP/SAVP 0\r\n"),
        (SRTP + PCMU, "m=audio 0 RTP/SAVP 0\r\n" + PCMU),
        (SRTP + PCMU, PCMU),
        (SRTP.replace("SAVP", "AVP"), PCMU),
    ],
)
def test_declined_srtp_is_not_encrypted(get_verdicts, loud_pcmu, offer, answer):
    packets = build_exchange(offer, answer) + build_rtp_stream(loud_pcmu, REVERSE)
    assert get_verdicts(packets) == CALLEE_SYNTHETIC


@pytest.mark.parametrize("media", [SRTP, SRTP.replace("SAVP", "AVP")])
def test_packets_are_counted_while_srtp_is_negotiated(segment_capture, loud_pcmu, media):
    signalling = build_exchange(media) + build_exchange(time_s=1.99, cseq=2)
    items = segment_capture(signalling + build_rtp_stream(loud_pcmu))
    assert get_error_messages(items) == [
        "call c1, caller: 100 RTP packet(s) not scored: SDP negotiated encrypted media (SRTP)"
    ]
    [ended] = filter_by_type(items, Ended)
    assert (ended.audio_samples, ended.lost_samples) == pytest.approx((32_000, 32_000), abs=2)


OFFER, ANSWER = build_sdp(CALLER, DYNAMIC_PCMU), build_sdp(CALLEE, DYNAMIC_PCMU)
NEGOTIATIONS = {
    "late offer": [
        build_request("INVITE"),
        build_response(200, ANSWER),
        build_request("ACK", OFFER),
    ],
    "prack": [
        build_request("INVITE"),
        build_response(183, ANSWER),
        build_request("PRACK", OFFER, cseq=2),
        build_response(200, cseq=2, method="PRACK"),
    ],
    "early media": [build_request("INVITE", OFFER), build_response(183, ANSWER)],
    "update": build_exchange(SRTP) + build_exchange(DYNAMIC_PCMU, method="UPDATE", cseq=2),
    "challenge": [
        build_request("INVITE", build_sdp(CALLER, SRTP)),
        build_response(407),
        *build_exchange(DYNAMIC_PCMU, cseq=2),
    ],
    "retransmitted offer": [*build_exchange(DYNAMIC_PCMU), build_request("INVITE", OFFER)],
    "answer not captured": [build_request("INVITE", OFFER)],
    "offer not captured": [build_response(200, ANSWER)],
}


@pytest.mark.parametrize("name", NEGOTIATIONS)
def test_each_negotiation_names_both_parties(get_verdicts, loud_pcmu, quiet_pcmu, name):
    media = build_rtp_stream(loud_pcmu, payload_type=97)
    media += build_rtp_stream(quiet_pcmu, REVERSE, payload_type=97, ssrc=2)
    expected = CALLER_SYNTHETIC | {("c1", "callee"): "not_detected"}
    assert get_verdicts(NEGOTIATIONS[name] + media) == expected


def build_nat_exchange(server, phone=PRIVATE, public_host=PUBLIC[0], **fields):
    """The SDP of both sides has addresses that the capture does not show."""
    hosts = public_host, "10.0.0.5"
    return [
        build_request("INVITE", build_sdp(phone, OPUS), 0, hosts, **fields),
        build_response(200, build_sdp(server, OPUS), 0, hosts[::-1], **fields),
    ]


@pytest.mark.parametrize("server_port", [5000, 7000], ids=["port preserved", "port translated"])
def test_double_nat(get_verdicts, loud_opus, server_port):
    media = build_rtp_stream(loud_opus, (PUBLIC, ("10.0.0.5", server_port)), 1, 111, 960)
    assert get_verdicts(build_nat_exchange(CALLEE) + media) == CALLER_SYNTHETIC


@pytest.mark.parametrize(
    ("server_ports", "hosts"),
    [((5000, 5002), [PUBLIC[0]] * 2), ((5000, 5000), [PUBLIC[0], "203.0.113.10"])],
    ids=["one nat", "one server port"],
)
def test_concurrent_calls_behind_nat_stay_apart(
    get_verdicts, loud_pcmu, quiet_pcmu, server_ports, hosts
):
    packets = []
    for index, payloads in enumerate([loud_pcmu, quiet_pcmu]):
        server, host = (CALLEE[0], server_ports[index]), hosts[index]
        packets += build_nat_exchange(server, public_host=host, call_id=f"c{index + 1}")
        packets += build_rtp_stream(payloads, ((host, 61_000 + index), ("10.0.0.5", server[1])), 1)
    assert get_verdicts(packets) == CALLER_SYNTHETIC | {("c2", "caller"): "not_detected"}


def test_unrelated_stream_between_the_same_hosts_is_another_call(get_verdicts, loud_pcmu):
    media = build_rtp_stream(loud_pcmu, ((CALLER[0], 6000), (CALLEE[0], 7000)))
    [(call_id, _)] = get_verdicts(build_exchange() + media)
    assert call_id == "192.0.2.1:6000-192.0.2.2:7000"


@pytest.mark.parametrize("answer_s", [5, 60])
def test_fork_answers_after_another_fork_failed(get_verdicts, loud_opus, answer_s):
    hosts = PUBLIC[0], CALLER[0]
    packets = [
        build_request("INVITE", build_sdp(CALLER, OPUS)),
        build_response(180, "", 0.1, hosts),
        build_response(486, "", 0.2, ("192.0.2.30", CALLER[0])),
        build_response(200, build_sdp(PRIVATE, OPUS), answer_s, hosts),
    ]
    media = build_rtp_stream(loud_opus, (PUBLIC, CALLER), answer_s + 0.1, 111, 960)
    assert get_verdicts(packets + media) == CALLEE_SYNTHETIC


def test_bye_to_a_second_fork_does_not_end_the_call(get_verdicts, quiet_pcmu, loud_pcmu):
    packets = [
        *build_exchange(tags=("1", "a")),
        build_response(200, build_sdp(("192.0.2.30", 5000)), 0.1, tags=("1", "b")),
        build_request("BYE", time_s=0.2, tags=("1", "b"), cseq=2),
        build_response(200, time_s=0.3, tags=("1", "b"), cseq=2, method="BYE"),
    ]
    media = build_rtp_stream(quiet_pcmu) + build_rtp_stream(
        loud_pcmu, start_s=9, first_sequence=200
    )
    assert get_verdicts(packets + media) == CALLER_SYNTHETIC


def test_both_sides_of_a_relay_get_a_track(get_verdicts, loud_pcmu):
    inner, outer = ("192.0.2.9", 7000), ("192.0.2.9", 8000)
    first_hop = build_exchange(DYNAMIC_PCMU, endpoints=(CALLER, inner), branch="a")
    second_hop = build_exchange(DYNAMIC_PCMU, endpoints=(outer, CALLEE), branch="b")
    packets = [first_hop[0], *second_hop, first_hop[1]]
    for endpoints in (CALLER, inner), (outer, CALLEE):
        packets += build_rtp_stream(loud_pcmu, endpoints, payload_type=97)
    assert get_verdicts(packets) == CALLER_SYNTHETIC | {("c1", "caller 2"): "synthetic"}


def test_sdp_after_the_first_packets_names_their_codec(segment_capture, loud_pcmu):
    packets = build_rtp_stream(loud_pcmu * 2, payload_type=97) + build_exchange(
        DYNAMIC_PCMU, time_s=2.5
    )
    items = segment_capture(packets)
    [ended], [message] = filter_by_type(items, Ended), get_error_messages(items)
    assert (ended.origin.call_id, ended.audio_samples) == ("c1", 250 * 320)
    assert "150 RTP packet(s)" in message


RFC_7865 = (
    '<participant participant_id="p{n}"><nameID aor="sip:{user}@a.example"/></participant>'
    '<stream stream_id="s{n}"><label>{n}</label></stream>'
    '<participantstreamassoc participant_id="p{n}"><send>s{n}</send><recv>s{other}</recv>'
    "</participantstreamassoc>"
)
METADATA = {
    "rfc 7865": ("recording", RFC_7865),
    "prefix and case": (
        "rs:Recording",
        '<rs:Participant Participant_ID="p{n}"><rs:nameId AOR="tel:{user}"/></rs:Participant>'
        '<rs:Stream streamId="s{n}"><rs:Label> {n} </rs:Label></rs:Stream>'
        '<rs:participantStreamAssoc participant_id="p{n}"><rs:Send>\r\n s{n}\r\n</rs:Send>'
        "</rs:participantStreamAssoc>",
    ),
    "draft": (
        "recording",
        '<participant id="p{n}"><aor>sip:{user}@a.example</aor><send>s{n}</send></participant>'
        '<stream id="s{n}"><label>{n}</label></stream>',
    ),
}
SIPREC_MEDIA = (
    "m=audio {port} RTP/AVP 0\r\na=label:1\r\nm=audio {next_port} RTP/AVP 0\r\na=label:2\r\n"
)
SECOND_STREAM = (CALLER[0], CALLER[1] + 2), (CALLEE[0], CALLEE[1] + 2)


def build_metadata(root, template, users=("1001", "2002")):
    entries = (template.format(n=n, other=3 - n, user=user) for n, user in enumerate(users, 1))
    return f'<?xml version="1.0"?>\r\n<{root} xmlns="urn:x">{"".join(entries)}</{root}>'


def build_siprec_setup(metadata):
    body = (
        f"--b\r\nContent-Type: application/sdp\r\n\r\n{build_sdp(CALLER, SIPREC_MEDIA)}\r\n"
        f"--b\r\nContent-Type: application/rs-metadata+xml\r\n\r\n{metadata}\r\n--b--\r\n"
    )
    return [build_request("INVITE", body), build_response(200, build_sdp(CALLEE, SIPREC_MEDIA))]


@pytest.mark.parametrize("name", METADATA)
def test_siprec_metadata_names_the_parties(segment_capture, loud_pcmu, name):
    media = build_rtp_stream(loud_pcmu[:50]) + build_rtp_stream(
        loud_pcmu[:99], SECOND_STREAM, ssrc=2
    )
    items = segment_capture(build_siprec_setup(build_metadata(*METADATA[name])) + media)
    assert [
        (ended.origin.track, ended.origin.caller, ended.origin.callee, ended.audio_samples // 320)
        for ended in filter_by_type(items, Ended)
    ] == [("1001", "1001", "2002", 50), ("2002", "1001", "2002", 99)]


@pytest.mark.parametrize(
    ("metadata", "tracks"),
    [
        (build_metadata(*METADATA["rfc 7865"]), ("1001", "2002")),
        ("", ("caller", "caller 2")),
        ('<!DOCTYPE r [<!ENTITY a "b">]><recording><stream>&a;<', ("caller", "caller 2")),
    ],
    ids=["metadata", "none", "malformed"],
)
def test_siprec_stream_that_starts_in_the_others_pause(
    get_verdicts, quiet_pcmu, loud_pcmu, metadata, tracks
):
    media = build_rtp_stream(quiet_pcmu[:50])
    media += build_rtp_stream(quiet_pcmu[50:], start_s=2, first_sequence=50)
    media += build_rtp_stream(loud_pcmu, SECOND_STREAM, 1.207, ssrc=2)
    expected = {("c1", tracks[0]): "not_detected", ("c1", tracks[1]): "synthetic"}
    assert get_verdicts(build_siprec_setup(metadata) + media) == expected


def test_siprec_update_moves_a_stream_to_a_new_participant(get_verdicts, quiet_pcmu, loud_pcmu):
    update = (
        '<recording><participant participant_id="p3"><nameID aor="sip:3003@a.example"/>'
        '</participant><participantstreamassoc participant_id="p3"><send>s1</send>'
        "</participantstreamassoc></recording>"
    )
    packets = build_siprec_setup(build_metadata(*METADATA["rfc 7865"]))
    packets += [build_request("UPDATE", update, 3.99, cseq=2)]
    verdicts = get_verdicts(packets + build_rtp_stream(quiet_pcmu + loud_pcmu))
    assert verdicts == {("c1", "1001"): "not_detected", ("c1", "3003"): "synthetic"}


def test_ssrc_that_resumes_does_not_share_a_track(get_verdicts, quiet_pcmu, loud_pcmu):
    media = build_rtp_stream(quiet_pcmu[:50])
    media += build_rtp_stream(loud_pcmu, start_s=1.207, ssrc=2)
    media += build_rtp_stream(quiet_pcmu[50:], start_s=2, first_sequence=50)
    verdicts = get_verdicts(build_exchange() + media)
    assert verdicts == CALLER_SYNTHETIC | {("c1", "caller 2"): "not_detected"}
