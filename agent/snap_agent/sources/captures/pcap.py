"""Incremental parser for pcap and pcapng files."""

import struct

from snap_agent.errors import InputError

MAX_RECORD_BYTES = 1 << 24
MAX_INTERFACES = 4096
MAX_TIME_S = 2**33
FILE_HEADER_BYTES = 24
# By magic number: seconds per tick, and the size of a record header. The last is Kuznetzov's
# modified format, which routers such as the FRITZ!Box write.
PCAP_VARIANTS = {0xA1B2C3D4: (1e-6, 16), 0xA1B23C4D: (1e-9, 16), 0xA1B2CD34: (1e-6, 24)}
SECTION_HEADER_BLOCK = b"\n\r\r\n"
PCAP_MAGICS = frozenset(
    struct.pack(f"{byte_order}I", magic) for magic in PCAP_VARIANTS for byte_order in "<>"
)
FILE_MAGICS = PCAP_MAGICS | {SECTION_HEADER_BLOCK}
INTERFACE_BLOCK, OBSOLETE_PACKET_BLOCK, SIMPLE_PACKET_BLOCK, ENHANCED_PACKET_BLOCK = 1, 2, 3, 6
RESOLUTION_OPTION, OFFSET_OPTION = 9, 14

Record = tuple[float, int, bytes]  # capture time in seconds since 1970, link type, frame


class RecordParser:
    """Accepts the bytes of a capture, or of several concatenated, in chunks of any size."""

    def __init__(self) -> None:
        self.error_message: str | None = None  # once set, the rest cannot be parsed
        self._buffer = b""
        self._needs_file_header = True
        self._is_pcapng = False
        self._byte_order = "<"
        self._record_header_bytes = 16
        self._interfaces: list[tuple[int, float, int]] = []  # link type, tick_s, offset_s
        self._time_s = 0.0

    @property
    def is_inside_record(self) -> bool:
        return bool(self._buffer)

    def parse_chunk(self, chunk: bytes) -> list[Record]:
        """Return the records that `chunk` completes. Corrupt data sets `error_message`."""
        self._buffer += chunk
        records: list[Record] = []
        try:
            while not self._needs_file_header or self._parse_file_header():
                parse = self._parse_blocks if self._is_pcapng else self._parse_records
                self._buffer = self._buffer[parse(self._buffer, records) :]
                if not self._needs_file_header:
                    break
        except (InputError, struct.error, IndexError):
            self.error_message = "the capture is damaged, and cannot be read further; try pcapfix"
        return records

    def _parse_file_header(self) -> bool:
        """Return False if the header is not yet complete."""
        if len(self._buffer) < FILE_HEADER_BYTES:
            return False
        if (magic := self._buffer[:4]) not in FILE_MAGICS:
            raise InputError
        self._needs_file_header, self._is_pcapng = False, magic == SECTION_HEADER_BLOCK
        if not self._is_pcapng:
            self._byte_order = ">" if magic[0] == 0xA1 else "<"
            number, link_type = struct.unpack_from(f"{self._byte_order}I16xI", self._buffer)
            tick_s, self._record_header_bytes = PCAP_VARIANTS[number]
            self._interfaces = [(link_type & 0xFFFF, tick_s, 0)]
            self._buffer = self._buffer[FILE_HEADER_BYTES:]
        return True

    def _parse_records(self, data: bytes, records: list[Record]) -> int:
        """Append the complete pcap records of `data`. Return the count of bytes consumed."""
        unpack = struct.Struct(f"{self._byte_order}III").unpack_from
        offset, size, header_bytes = 0, len(data), self._record_header_bytes
        link_type, tick_s, _ = self._interfaces[0]
        while (start := offset + header_bytes) <= size:
            seconds, ticks, length = unpack(data, offset)
            if not 0 < length <= MAX_RECORD_BYTES:
                # In the header of a following file, this field is 0 or pcapng's byte-order magic.
                self._needs_file_header = True
                break
            if (end := start + length) > size:
                break
            records.append((seconds + ticks * tick_s, link_type, data[start:end]))
            offset = end
        return offset

    def _parse_blocks(self, data: bytes, records: list[Record]) -> int:
        """Append the packets in the complete pcapng blocks of `data`. Return the bytes consumed."""
        offset, size = 0, len(data)
        while offset + 12 <= size:
            if (magic := data[offset : offset + 4]) in FILE_MAGICS:
                if magic != SECTION_HEADER_BLOCK:
                    self._needs_file_header = True
                    break
                self._byte_order, self._interfaces = ">" if data[offset + 8] == 0x1A else "<", []
            block_type, length = struct.unpack_from(f"{self._byte_order}II", data, offset)
            if length % 4 or not 12 <= length <= MAX_RECORD_BYTES:
                raise InputError
            if (end := offset + length) > size:
                break
            if block_type in (ENHANCED_PACKET_BLOCK, OBSOLETE_PACKET_BLOCK):
                layout = "IIII" if block_type == ENHANCED_PACKET_BLOCK else "H2xIII"
                interface, high, low, frame_bytes = struct.unpack_from(
                    self._byte_order + layout, data, offset + 8
                )
                link_type, tick_s, offset_s = self._interfaces[interface]
                self._time_s = offset_s + (high << 32 | low) * tick_s
                if frame_bytes > length - 32 or not 0 <= self._time_s < MAX_TIME_S:
                    raise InputError
                start = offset + 28
                records.append((self._time_s, link_type, data[start : start + frame_bytes]))
            elif block_type == SIMPLE_PACKET_BLOCK:
                records.append((self._time_s, self._interfaces[0][0], data[offset + 12 : end - 4]))
            elif block_type == INTERFACE_BLOCK:
                self._add_interface(data[offset + 8 : end - 4])
            offset = end
        return offset

    def _add_interface(self, body: bytes) -> None:
        [link_type] = struct.unpack_from(f"{self._byte_order}H", body)
        tick_s, offset_s, offset = 1e-6, 0, 8
        while offset + 4 <= len(body):
            option, length = struct.unpack_from(f"{self._byte_order}HH", body, offset)
            if option == RESOLUTION_OPTION:
                tick_s = (2.0 if body[offset + 4] & 0x80 else 10.0) ** -(body[offset + 4] & 0x7F)
            elif option == OFFSET_OPTION:
                [offset_s] = struct.unpack_from(f"{self._byte_order}q", body, offset + 4)
            offset += 4 + length + -length % 4
        if len(self._interfaces) == MAX_INTERFACES:
            raise InputError
        self._interfaces.append((link_type, tick_s, offset_s))
