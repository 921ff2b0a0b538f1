"""Reads the labelled calls of a history as a dataset."""

import logging
from pathlib import Path

from snap_agent.errors import ConfigError
from snap_agent.history.audio.directory import AudioDirectory
from snap_agent.history.records import open_records
from snap_exporter.data.datasets import Clip

log = logging.getLogger(__name__)


def read_labelled_clips(file: Path) -> list[Clip]:
    """Return the stored audio of each labelled record. Raises ConfigError if there is none."""
    if not file.is_file():
        raise ConfigError(f"{file}: there is no history. Run the agent with --keep-audio.")
    with open_records(file) as records:
        directory = AudioDirectory(file, records.open_transaction)
        labelled_count = sum(count for count, _ in records.count_labels().values())
        clips = [
            Clip(Path(str(audio.content)), record.label == "synthetic", {"source": "history"})
            for record in reversed(records.list_labelled())
            if (audio := directory.read_audio(record.id))
        ]
    if not clips:
        raise ConfigError(
            f"{file}: has {labelled_count} labelled call(s), and none with audio. Run the agent "
            "with --keep-audio, and label calls in `snap-agent console`."
        )
    if skipped_count := labelled_count - len(clips):
        log.info("%d labelled call(s) have no audio, and are skipped", skipped_count)
    return clips
