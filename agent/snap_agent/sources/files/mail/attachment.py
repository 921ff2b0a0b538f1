"""A file found in a mail."""

import io
from dataclasses import dataclass
from typing import BinaryIO

from snap_agent.errors import InputError


@dataclass(frozen=True)
class Attachment:
    name: str
    content: bytes = b""
    error_message: str | None = None  # set if the content could not be extracted
    is_media: bool = False  # the mail declares it as audio, video or a message

    def open(self) -> BinaryIO:
        """Return the content as a file. Raises `InputError` if it could not be extracted."""
        if self.error_message:
            raise InputError(self.error_message)
        return io.BytesIO(self.content)
