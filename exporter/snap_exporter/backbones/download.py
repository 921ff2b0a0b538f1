"""Downloads backbones from the Hugging Face hub."""

import errno
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import numpy as np
from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
    hf_raise_for_status,
    try_to_load_from_cache,
)
from huggingface_hub.errors import RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]
from numpy.typing import NDArray
from tqdm import tqdm

from snap_agent.errors import ConfigError, TransientError
from snap_agent.storage import get_cache_directory, write_atomically
from snap_exporter.backbones.checkpoint import WEIGHT_FILES, Checkpoint, Tensors
from snap_exporter.backbones.retry import call_with_retries, format_cause, is_transient

log = logging.getLogger(__name__)

SAFETENSORS_FILE, TORCH_FILE = WEIGHT_FILES
CONFIG_FILE = "config.json"
HEADER_LENGTH_BYTES = 8  # a safetensors file begins with the length of its JSON header
NUMPY_DTYPES = {"F32": "<f4", "F16": "<f2"}
MAX_TIMEOUT_S = 86_400  # httpx2 2.19 raises OverflowError for a timeout over 2**31 ms


class HubTensors:
    """A safetensors file on the hub, cached as one file per tensor so that downloads resume."""

    def __init__(self, hub_id: str, config_file: Path) -> None:
        self._hub_id, self._commit = hub_id, config_file.parent.name
        self._directory = Path(constants.HF_ASSETS_CACHE, "snap-agent", hub_id, self._commit)
        header_file = self._directory / "header.json"
        if not header_file.is_file():
            length_field = call_with_retries(
                lambda: b"".join(self._stream_range(0, HEADER_LENGTH_BYTES))
            )
            header_end = HEADER_LENGTH_BYTES + int.from_bytes(length_field, "little")
            self._download_range(header_file, HEADER_LENGTH_BYTES, header_end)
        self._data_offset = HEADER_LENGTH_BYTES + header_file.stat().st_size
        self._header = json.loads(header_file.read_bytes())
        tensors = Tensors(self._directory, {name: name for name in self._header}, self._read_tensor)
        self.checkpoint = Checkpoint(json.loads(config_file.read_bytes()), tensors)

    def get_shape(self, name: str) -> list[int]:
        return list(self._header[name]["shape"])

    def fetch_tensors(self, names: Iterable[str]) -> None:
        """Download the tensors in `names` that are not cached. Raises as `find_backbone` does."""
        spans = {name: self._header[name]["data_offsets"] for name in names}
        sizes = {name: end - start for name, (start, end) in spans.items()}
        missing = [name for name in spans if _get_size(self._get_path(name)) != sizes[name]]
        if not missing:
            return
        total_bytes = sum(sizes.values())
        cached_bytes = total_bytes - sum(sizes[name] for name in missing)
        with (
            _translate_errors(self._hub_id, self._commit),
            tqdm(
                desc=f"downloading {self._hub_id}",
                total=total_bytes,
                initial=cached_bytes,
                unit="B",
                unit_scale=True,
            ) as progress,
        ):
            for name in missing:
                start, end = (self._data_offset + offset for offset in spans[name])
                self._download_range(self._get_path(name), start, end)
                progress.update(sizes[name])

    def remove_tensors(self) -> None:
        """Delete the cached header and tensors."""
        shutil.rmtree(self._directory)

    def _read_tensor(self, name: str) -> NDArray[np.floating]:
        if (dtype := self._header[name]["dtype"]) not in NUMPY_DTYPES:
            raise ConfigError(
                f"{self._hub_id}: tensor {name} has dtype {dtype}; expected F32 or F16."
            )
        self.fetch_tensors([name])
        return np.fromfile(self._get_path(name), NUMPY_DTYPES[dtype]).reshape(self.get_shape(name))

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{quote(name, safe='')}.tensor"

    def _stream_range(self, start: int, end: int) -> Iterator[bytes]:
        url = hf_hub_url(self._hub_id, SAFETENSORS_FILE, revision=self._commit)
        range_headers = {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        headers = build_hf_headers() | range_headers
        timeout_s = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with get_session().stream(
            "GET", url, headers=headers, timeout=timeout_s, follow_redirects=True
        ) as response:
            hf_raise_for_status(response)
            content_range = response.headers.get("Content-Range", "")
            if not content_range.startswith(f"bytes {start}-{end - 1}/"):
                raise OSError(errno.EPROTO, "the server does not support range requests")
            yield from response.iter_bytes()

    def _download_range(self, file: Path, start: int, end: int) -> None:
        def write_range() -> None:
            with write_atomically(file) as temporary_file, temporary_file.open("wb") as stream:
                stream.writelines(self._stream_range(start, end))

        call_with_retries(write_range)


def limit_hub_timeouts() -> None:
    """Limit the timeouts that the hub client read from the environment to MAX_TIMEOUT_S."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, MAX_TIMEOUT_S)


def find_backbone(hub_id: str, revision: str | None) -> Path | HubTensors:
    """Return a directory with the whole checkpoint, or else its tensors on the hub.

    A repository without a safetensors file is downloaded whole. Raises TransientError if the hub
    is still unavailable after the retries, and ConfigError for any other failure.
    """
    limit_hub_timeouts()
    manual_directory = _get_manual_directory(hub_id)
    if any((manual_directory / name).is_file() for name in WEIGHT_FILES):
        return manual_directory

    def find_cached_file(name: str) -> str | None:
        path = try_to_load_from_cache(hub_id, name, revision=revision)
        return path if isinstance(path, str) else None

    with _translate_errors(hub_id, revision):
        config_file = find_cached_file(CONFIG_FILE) or _download_file(hub_id, CONFIG_FILE, revision)
        if not any(map(find_cached_file, WEIGHT_FILES)):
            try:
                return HubTensors(hub_id, Path(config_file))
            except RemoteEntryNotFoundError:
                log.info("downloading %s", hub_id)
                _download_file(hub_id, TORCH_FILE, revision)
    return Path(config_file).parent


def _download_file(hub_id: str, name: str, revision: str | None) -> str:
    def download_once() -> str:
        # Fails fast during an outage. Some versions of hf_hub_download retry internally, which
        # would multiply the delays.
        url = hf_hub_url(hub_id, name, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return hf_hub_download(hub_id, name, revision=revision)

    return call_with_retries(download_once)


def _get_manual_directory(hub_id: str) -> Path:
    """Return the directory into which a user without network access copies the checkpoint."""
    return get_cache_directory() / "backbones" / hub_id


def _get_size(file: Path) -> int | None:
    return file.stat().st_size if file.is_file() else None


@contextmanager
def _translate_errors(hub_id: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub client propagates its HTTP library's exception types
        error_type = TransientError if is_transient(error) else ConfigError
        raise error_type(
            f"{hub_id}: is not a directory, and could not be downloaded ({format_cause(error)}). "
            "Run again to resume. On a machine without network access, give --model the graph "
            "that `snap-model export starter --out starter.onnx` writes on another (about 106 MB; "
            "see docs/administration.md). Only to fit or export here, "
            f"copy {CONFIG_FILE} and {' or '.join(WEIGHT_FILES)} from "
            f"https://huggingface.co/{hub_id}/tree/{revision or 'main'} into "
            f"{_get_manual_directory(hub_id)}"
        ) from error
