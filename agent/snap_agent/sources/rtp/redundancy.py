"""Redundant audio (RFC 2198): a primary payload preceded by copies of earlier ones."""

from msgspec.structs import replace

from snap_agent.sources.rtp.packets import Packet

BLOCK_HEADER_BYTES = 4


def split_redundant_packet(packet: Packet) -> list[Packet]:
    """Return one packet for each block of `packet`: the oldest first, and the primary last.

    Returns [packet] if the block lengths are inconsistent with the payload.
    """
    payload, offset = packet.payload, 0
    headers = []
    while offset < len(payload) and payload[offset] & 0x80:
        headers.append(int.from_bytes(payload[offset : offset + BLOCK_HEADER_BYTES]))
        offset += BLOCK_HEADER_BYTES
    if offset + 1 + sum(header & 0x3FF for header in headers) > len(payload):
        return [packet]
    primary_type, offset = payload[offset], offset + 1
    blocks = []
    for header in headers:
        age_ticks, length = header >> 10 & 0x3FFF, header & 0x3FF
        block = payload[offset : offset + length]
        timestamp, offset = packet.timestamp - age_ticks, offset + length
        blocks.append(
            replace(packet, payload_type=header >> 24 & 0x7F, timestamp=timestamp, payload=block)
        )
    blocks.sort(key=lambda block: block.timestamp)
    return [*blocks, replace(packet, payload_type=primary_type, payload=payload[offset:])]
