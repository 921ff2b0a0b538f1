"""Attributes Windows audio sessions, which name only a process id, to applications."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import PureWindowsPath
from typing import NamedTuple

import psutil

from snap_agent.sources.devices.servers.state import (
    Application,
    MicrophoneStream,
    OutputDevice,
    PlaybackStream,
)

EMBEDDED_BROWSERS = frozenset({"msedgewebview2.exe", "qtwebengineprocess.exe"})  # play for a host
SYSTEM_BINARIES = frozenset({"svchost.exe", "audiodg.exe"})  # such as "Listen to this device"


class _Owner(NamedTuple):
    application: Application
    ancestor_ids: frozenset[int]


class SessionOwners:
    """Caches each process's application for as long as the process has an active session."""

    def __init__(self) -> None:
        self._owners: dict[int, _Owner | None] = {}

    def identify_streams(
        self, playing_devices: Mapping[int, OutputDevice], recording_ids: Collection[int]
    ) -> tuple[tuple[PlaybackStream, ...], tuple[MicrophoneStream, ...]]:
        """`playing_devices` has an output of each playing process, by process id."""
        self._owners = {
            pid: self._owners[pid] if pid in self._owners else _identify_owner(pid)
            for pid in (*playing_devices, *recording_ids)
        }
        owners = {pid: owner for pid, owner in self._owners.items() if owner}
        players = {pid: owners[pid] for pid in playing_devices if pid in owners}
        playback_streams = tuple(
            PlaybackStream(pid, owner.application, str(pid), playing_devices[pid])
            for pid, owner in players.items()
            # The recording of a process includes its descendants.
            if not any(
                players[ancestor_id].application == owner.application
                for ancestor_id in owner.ancestor_ids & players.keys()
            )
        )
        microphone_streams = tuple(
            MicrophoneStream(owners[pid].application, str(pid))
            for pid in recording_ids
            if pid in owners
        )
        return playback_streams, microphone_streams


def _identify_owner(pid: int) -> _Owner | None:
    """Return None for the system's sounds (`pid` 0), the agent, and a process that has exited."""
    binary, ancestor_ids = f"process {pid}", []  # an unreadable name must not hide a call
    try:
        process = psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None
    with suppress(psutil.Error, OSError):
        binary = process.name()
    with suppress(psutil.Error, OSError):
        ancestors = process.parents()
        ancestor_ids = [ancestor.pid for ancestor in ancestors]
        while ancestors and binary.lower() in EMBEDDED_BROWSERS:
            binary = ancestors.pop(0).name()
    if not pid or os.getpid() in (pid, *ancestor_ids[:1]) or binary.lower() in SYSTEM_BINARIES:
        return None
    return _Owner(Application(PureWindowsPath(binary).stem, binary), frozenset(ancestor_ids))
