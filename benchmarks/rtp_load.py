"""Packet loss of many real-time RTP streams on loopback, with a capped receive buffer (Linux)."""

import argparse
import json
import socket
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKET_S, PACKET_BYTES = 0.02, 160
# Caps SO_RCVBUF in the agent's process, as net.core.rmem_max would. The kernel doubles the value.
CAPPED_AGENT_SCRIPT = """
import socket, sys
from snap_agent.app.cli import main
set_option = socket.socket.setsockopt
def set_capped_option(self, level, option, value):
    if (level, option) == (socket.SOL_SOCKET, socket.SO_RCVBUF):
        value = min(value, int(sys.argv[1]) // 2)
    set_option(self, level, option, value)
socket.socket.setsockopt = set_capped_option
sys.exit(main(sys.argv[2:]))
"""


def send_streams(address, mulaw, stream_count, packet_count):
    """Send one packet of every stream each 20 ms, from one socket."""
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        start_time = time.monotonic()
        for sequence in range(packet_count):
            time.sleep(max(0, start_time + sequence * PACKET_S - time.monotonic()))
            for ssrc in range(stream_count):
                offset = (sequence + 7 * ssrc) % (len(mulaw) // PACKET_BYTES) * PACKET_BYTES
                header = struct.pack("!BBHII", 0x80, 0, sequence, PACKET_BYTES * sequence, ssrc)
                sender.sendto(header + mulaw[offset : offset + PACKET_BYTES], address)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("speech", type=Path, help="headerless 8 kHz mu-law speech")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--streams", type=int, default=128)
    parser.add_argument("--seconds", type=int, default=20)
    parser.add_argument("--buffer-bytes", type=int, default=212_992)
    arguments = parser.parse_args()
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        address = probe.getsockname()
    packet_count = round(arguments.seconds / PACKET_S)
    command = [sys.executable, "-c", CAPPED_AGENT_SCRIPT, str(arguments.buffer_bytes)]
    command += ["--model", arguments.model, "--input", f"rtp://:{address[1]}"]
    with tempfile.NamedTemporaryFile() as output, subprocess.Popen(command, stdout=output) as agent:
        events_path = Path(output.name)
        while not events_path.stat().st_size:  # the ready event
            if agent.poll() is not None:
                sys.exit(agent.returncode)
            time.sleep(0.1)
        send_streams(address, arguments.speech.read_bytes(), arguments.streams, packet_count)
        agent.terminate()
        agent.wait()
        events = map(json.loads, events_path.read_text().splitlines())
    summaries = [event for event in events if event["event"] == "summary"]
    sent_count = arguments.streams * packet_count
    lost_count = sent_count - round(sum(summary["audio_s"] for summary in summaries) / PACKET_S)
    print(f"{len(summaries)} streams; {lost_count} of {sent_count} packets lost")


if __name__ == "__main__":
    main()
