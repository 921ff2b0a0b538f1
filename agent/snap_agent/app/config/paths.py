"""Paths of the user's files. Imports little, so that the control commands start fast."""

import logging
import os
import stat
import sys
from pathlib import Path
from typing import Any

from msgspec import UNSET, Struct, UnsetType
from platformdirs import site_config_path, user_config_path, user_data_path

from snap_agent.errors import ConfigError
from snap_agent.validation import load_yaml

log = logging.getLogger(__name__)

CONFIG_FORMAT = 1
WINDOWS_ADMIN_SIDS = (22, 26)  # WinLocalSystemSid, WinBuiltinAdministratorsSid


class _HistorySetting(Struct):
    history: str | UnsetType | None = UNSET


def find_config_files(explicit_file: Path | None) -> list[Path]:
    """Return the machine-wide config.yaml, then `explicit_file` or else the user's, if they exist.

    The working directory is never searched: someone else's config.yaml could name a hook.
    """
    user_file = user_config_path("snap-agent", False) / "config.yaml"
    override_file = explicit_file or (user_file if user_file.is_file() else None)
    return [file for file in (_find_machine_file(), override_file) if file]


def _find_machine_file() -> Path | None:
    directories = [site_config_path("snap-agent", False)]
    if sys.platform not in ("win32", "darwin"):
        directories.append(Path("/etc/snap-agent"))
    for file in (directory / "config.yaml" for directory in directories):
        if os.path.isfile(file):  # noqa: PTH113 (Path.is_file raises without permission)
            if _is_trusted(file):
                return file
            log.warning(
                "%s: is ignored, since another user could have written it. Make an administrator "
                "its owner, and remove other users' write permission.",
                file,
            )
    return None


def _is_trusted(file: Path) -> bool:
    """Return whether only an administrator or this user controls `file`, which can name a hook."""
    if sys.platform == "win32":
        import ctypes

        owner, descriptor = ctypes.c_void_p(), ctypes.c_void_p()
        windll, outputs = ctypes.windll, (ctypes.byref(owner), None, None, None)
        # 1, 1: SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION
        if windll.advapi32.GetNamedSecurityInfoW(
            str(file), 1, 1, *outputs, ctypes.byref(descriptor)
        ):
            return False
        is_trusted = any(windll.advapi32.IsWellKnownSid(owner, sid) for sid in WINDOWS_ADMIN_SIDS)
        windll.kernel32.LocalFree(descriptor)
        return is_trusted
    else:  # noqa: RET505 (mypy skips a platform's branch only in this form)
        status = file.stat()
        return status.st_uid in (0, os.getuid()) and not status.st_mode & stat.S_IWOTH


def find_history_file(explicit_file: Path | None, config_file: Path | None) -> Path:
    """Return `explicit_file`, or else the settings' history, or else the default one."""
    file = explicit_file or read_history_setting(config_file) or get_default_history_path()
    return file.expanduser()


def read_history_setting(explicit_file: Path | None) -> Path | None:
    """Return the `history` setting of the config files, if any. Raises ConfigError."""
    for file in reversed(find_config_files(explicit_file)):
        if (name := load_yaml(file, _HistorySetting, CONFIG_FORMAT).history) is not UNSET:
            return Path(expand_paths("history", name)) if name else None
    return None


def get_default_history_path() -> Path:
    """Return the path of the history that service definitions use."""
    return user_data_path("snap-agent", False) / "history.db"


def expand_paths(key: str, value: Any) -> Any:
    """Return the setting `key`'s `value` (a path, a tuple of paths or None) with ~ expanded.

    Raises ConfigError for a path that the operating system cannot represent.
    """
    if isinstance(value, tuple):
        return tuple(expand_paths(key, path) for path in value)
    if not value:
        return value
    try:
        encoded_path = os.fsencode(value)
    except UnicodeEncodeError as error:
        raise ConfigError(
            f"{key} has a character that the locale's encoding ({error.encoding}) cannot put in a "
            "path. Remove it, or use a UTF-8 locale."
        ) from None
    if b"\0" in encoded_path:
        raise ConfigError(
            f"{key} has a NUL character. In YAML, put a path with backslashes in single quotes."
        )
    return os.path.expanduser(value)  # noqa: PTH111 (Path would also normalize a URL)
