"""Request bodies with a size limit, and audio responses with byte ranges."""

import re
from collections.abc import Iterator
from io import BytesIO

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from snap_agent.history.audio.recording import HEADER_BYTES, build_wav_header
from snap_agent.units import Float32Array

CHUNK_BYTES = 1 << 18
MAX_RANGE_BYTES = 1 << 21  # a player asks for the rest of the file, and drops it when it seeks


async def read_body(request: Request, max_bytes: int, error_message: str) -> BytesIO:
    """Return the body, in memory. Raises HTTPException 413 as soon as it exceeds `max_bytes`."""
    body = BytesIO()
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise HTTPException(413, error_message)
    async for chunk in request.stream():
        if body.tell() + len(chunk) > max_bytes:
            raise HTTPException(413, error_message)
        body.write(chunk)
    body.seek(0)
    return body


def create_audio_response(request: Request, samples: Float32Array) -> Response:
    """Return `samples` as a WAV file. FileResponse cannot serve memory, or a file that grows."""
    header, data = build_wav_header(samples.nbytes), samples.view("uint8")
    size = len(header) + len(data)
    start, end, headers = 0, size, {"Accept-Ranges": "bytes"}
    # A server may ignore the other forms of Range, which media players do not send.
    if match := re.fullmatch(r"bytes=(\d{1,18})-(\d{0,18})", request.headers.get("range", "")):
        start = int(match[1])
        end = min(int(match[2] or size) + 1, size, start + MAX_RANGE_BYTES)
        if start >= end:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"

    def generate_chunks() -> Iterator[bytes]:
        yield header[start:end]
        selected = data[max(start - HEADER_BYTES, 0) : max(end - HEADER_BYTES, 0)]
        for offset in range(0, len(selected), CHUNK_BYTES):
            yield selected[offset : offset + CHUNK_BYTES].tobytes()

    headers["Content-Length"] = str(end - start)
    return StreamingResponse(generate_chunks(), 206 if match else 200, headers, "audio/wav")
