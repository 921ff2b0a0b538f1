"""The history's `journal` table: the events that a webhook or syslog server has yet to receive."""

import hashlib
import logging
import sqlite3
import time
from typing import NamedTuple

from snap_agent.events import Event, Identified, Recalled, to_json
from snap_agent.history.database import OpenTransaction

log = logging.getLogger(__name__)

# Created on first use. A history is complete without it, so it is no part of the format's version.
_CREATE_TABLE = """
CREATE TABLE IF NOT EXISTS journal (
    id INTEGER PRIMARY KEY, time REAL, destination TEXT, event_id TEXT, json TEXT,
    UNIQUE (destination, event_id))
"""


class Message(NamedTuple):
    event_id: str
    body: str  # the event's JSON


def create_message(event: Event) -> Message | None:
    """Return `event` as a message, or None if events of its type are not forwarded."""
    if isinstance(event, Identified) and event.event_id and not isinstance(event, Recalled):
        return Message(event.event_id, to_json(event))
    return None


class Journal:
    """The undelivered messages of one destination. Any thread may use it."""

    def __init__(self, open_transaction: OpenTransaction, destination: str) -> None:
        """Raises sqlite3.Error. Only a hash of `destination` is stored: it may be a credential."""
        self._open_transaction = open_transaction
        self._destination = hashlib.sha256(ascii(destination).encode()).hexdigest()
        with open_transaction() as database:
            database.execute(_CREATE_TABLE)

    def add_message(self, database: sqlite3.Connection, message: Message) -> None:
        """Add `message` within the caller's transaction."""
        row = time.time(), self._destination, *message
        database.execute("INSERT OR IGNORE INTO journal VALUES (NULL, ?, ?, ?, ?)", row)

    def read_messages(self, max_count: int) -> list[Message]:
        """Return the oldest messages."""
        query = "SELECT event_id, json FROM journal WHERE destination = ? ORDER BY id LIMIT ?"
        return [Message(*row) for row in self._execute_statement(query, max_count)]

    def count_messages(self) -> int:
        rows = self._execute_statement("SELECT count(*) FROM journal WHERE destination = ?")
        return int(rows[0][0]) if rows else 0

    def remove_message(self, message: Message) -> None:
        statement = "DELETE FROM journal WHERE destination = ? AND event_id = ?"
        self._execute_statement(statement, message.event_id)

    def _execute_statement(self, statement: str, *values: object) -> list[tuple[str, str]]:
        """A failure is only logged: it leaves rows, which the next run delivers."""
        try:
            with self._open_transaction() as database:
                return database.execute(statement, [self._destination, *values]).fetchall()
        except sqlite3.Error as error:
            log.warning("the history's journal: %s", error)
            return []
