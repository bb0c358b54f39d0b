"""rosbag2's SQLite file. `rosbags` refuses one that is cut off, so it is queried here."""

import sqlite3
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from td3_serve._ros.bags.storage import Message, Topic
from td3_serve._shared.errors import UsageError


class SqliteFile:
    def __init__(self, path: Path) -> None:
        # A recorder that was killed leaves its newest messages in a write-ahead log.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        self._address, self.is_cut = f"{path.absolute().as_uri()}?{mode}", False
        tables = {name for (name,) in self._rows("SELECT name FROM sqlite_master")}
        if not tables >= {"topics", "messages"}:
            raise UsageError(
                "it is an SQLite database without a bag's tables, or with damaged ones"
            )
        # SQLite fills a page that is cut with zeros, and may then give a row with some of those.
        (page,) = next(self._rows("PRAGMA page_size"))
        self._doubtful_bytes = page if path.stat().st_size % page else 0
        self.is_cut |= bool(self._doubtful_bytes)
        self._has_definitions = "message_definitions" in tables
        rows = self._rows("SELECT id, name, type, serialization_format FROM topics")
        self._topics = {number: rest for number, *rest in rows}
        # This reaches each page, so from here on it is known whether the file is whole.
        self._used = {n for (n,) in self._rows("SELECT topic_id FROM messages")}

    def _rows(self, query: str) -> Iterator[Any]:
        try:
            with closing(sqlite3.connect(self._address, uri=True)) as database:
                # With this, SQLite opens a file that is shorter than its header says.
                database.execute("PRAGMA writable_schema = ON")
                yield from database.execute(query)
        except (sqlite3.DatabaseError, UnicodeError) as error:
            if getattr(error, "sqlite_errorcode", 0) & 0xFF != sqlite3.SQLITE_CORRUPT:
                raise UsageError(f"SQLite cannot read it: {error}") from None
            self.is_cut = True

    def topics(self) -> dict[str, Topic]:
        query = "SELECT topic_type, encoded_message_definition, encoding FROM message_definitions"
        rows = self._rows(query) if self._has_definitions else ()
        definitions = {kind: (text, "idl" in encoding) for kind, text, encoding in rows}
        return {
            name: Topic(kind, encoding, *definitions.get(kind, ("", False)))
            for number, (name, kind, encoding) in self._topics.items()
            if number in self._used
        }

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        names = {int(number): name for number, (name, *_) in self._topics.items() if name in topics}
        query = (
            "SELECT timestamp, topic_id, data FROM messages "
            f"WHERE topic_id IN ({', '.join(map(str, names))}) "
            f"ORDER BY {'id' if self.is_cut else 'timestamp'}"
        )
        held, later = deque[Message](), 0  # and the bytes that follow the first of them
        for time, number, data in self._rows(query):
            if not (isinstance(time, int) and isinstance(data, bytes)):
                self.is_cut = True
                return
            later += len(data) * bool(held)
            held.append((time, names[number], data))
            while held and later >= self._doubtful_bytes:
                yield held.popleft()
                later -= len(held[0][2]) if held else 0
