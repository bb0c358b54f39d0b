"""An MCAP file: through its index, or from the start if that is missing."""

import struct
from collections.abc import Collection, Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO

import lz4.frame
import zstandard
from mcap.data_stream import ReadDataStream
from mcap.exceptions import McapError
from mcap.opcode import Opcode
from mcap.reader import SeekingReader
from mcap.records import Channel, Chunk, McapRecord, Message as McapMessage, Schema
from mcap.stream_reader import StreamReader, breakup_chunk
from mcap.summary import Summary

from td3_serve._ros.bags.storage import LARGEST_CHUNK, Message, Topic, expect_chunk_size
from td3_serve._shared.errors import UsageError

# lz4 raises RuntimeError, and a wrong checksum is a ValueError.
_DAMAGE = McapError, struct.error, zstandard.ZstdError, RuntimeError, ValueError, KeyError
_BAD_OFFSET = OSError, OverflowError, MemoryError


def _topic(channel: Channel, schema: Schema | None) -> Topic:
    if schema is None:
        return Topic("", channel.message_encoding)
    text = schema.data.decode(errors="replace")
    return Topic(schema.name, channel.message_encoding, text, "idl" in schema.encoding)


def _cut_chunk(file: IO[bytes], start: int) -> Iterator[McapRecord]:
    """What is whole in the chunk that begins there, if the file ends within one."""
    file.seek(start)
    stream = ReadDataStream(file)
    with suppress(*_DAMAGE, *_BAD_OFFSET):
        opcode, length = stream.read1(), stream.read8()
        if opcode == Opcode.CHUNK and length <= LARGEST_CHUNK:
            chunk = Chunk.read(stream)
            expect_chunk_size(chunk.uncompressed_size)
            data = chunk.data
            if chunk.compression == "zstd":
                data = zstandard.ZstdDecompressor().decompressobj().decompress(data)
            elif chunk.compression == "lz4":
                data = lz4.frame.LZ4FrameDecompressor().decompress(data)
            if stream.count < 9 + length:  # otherwise it is damaged, and cannot be trusted
                yield from StreamReader(BytesIO(data), skip_magic=True).records


class McapFile:
    def __init__(self, path: Path) -> None:
        self._path, self.is_cut = path, False
        self._summary: Summary | None = None
        with path.open("rb") as file, suppress(*_DAMAGE, *_BAD_OFFSET):
            summary = SeekingReader(file, record_size_limit=LARGEST_CHUNK).get_summary()
            if summary and summary.chunk_indexes and summary.channels and summary.statistics:
                self._summary = summary
        for chunk in self._summary.chunk_indexes if self._summary else ():
            expect_chunk_size(chunk.uncompressed_size)

    def _records(self) -> Iterator[McapRecord]:
        with self._path.open("rb") as file:
            reader, start = StreamReader(file, False, True, record_size_limit=LARGEST_CHUNK), 0
            try:
                for record in reader.records:
                    if isinstance(record, Chunk):
                        expect_chunk_size(record.uncompressed_size)
                        yield from breakup_chunk(record, validate_crc=True)
                    else:
                        yield record
                    start = file.tell()
            except UsageError:
                raise
            except _DAMAGE:
                self.is_cut = True
                yield from _cut_chunk(file, start)

    def _scanned(self) -> Iterator[tuple[Schema | None, Channel, McapMessage]]:
        schemas, channels = dict[int, Schema](), dict[int, Channel]()
        for record in self._records():
            if isinstance(record, McapMessage):
                if channel := channels.get(record.channel_id):
                    yield schemas.get(channel.schema_id), channel, record
            elif isinstance(record, Channel):
                channels[record.id] = record
            elif isinstance(record, Schema):
                schemas[record.id] = record

    def topics(self) -> dict[str, Topic]:
        if not ((summary := self._summary) and summary.statistics):
            found = {channel.id: (channel, schema) for schema, channel, _ in self._scanned()}
            return {channel.topic: _topic(channel, schema) for channel, schema in found.values()}
        counts = summary.statistics.channel_message_counts
        return {
            channel.topic: _topic(channel, summary.schemas.get(channel.schema_id))
            for channel in summary.channels.values()
            if not counts or counts.get(channel.id)
        }

    def messages(self, topics: Collection[str]) -> Iterator[Message]:
        with self._path.open("rb") as file:
            reader = SeekingReader(file, validate_crcs=True, record_size_limit=LARGEST_CHUNK)
            try:
                for _, channel, message in (
                    reader.iter_messages(topics) if self._summary else self._scanned()
                ):
                    if channel.topic in topics:
                        yield message.log_time, channel.topic, message.data
            except UsageError:
                raise
            except _DAMAGE:
                self.is_cut = True
