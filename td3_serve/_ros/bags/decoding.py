"""From a message's bytes to an object with its fields, by the definition that the bag has."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

from rosbags.serde import SerdeError
from rosbags.typesys import (
    Stores,
    TypesysError,
    get_types_from_idl,
    get_types_from_msg,
    get_typestore,
)
from rosbags.typesys.store import Typestore

from td3_serve._ros.bags.storage import Topic
from td3_serve._ros.readers import PATHS, STATIC_FRAMES, TRAJECTORY
from td3_serve._shared.errors import UsageError

_MOST_SPARE = 16
_INTERPRETED = {STATIC_FRAMES, TRAJECTORY}.union(*PATHS.values())


def type_name(name: str) -> str:
    """As ROS 2 spells it."""
    return name.replace("/", "/msg/") if name.count("/") == 1 else name


@cache
def standard_types() -> Typestore:
    return get_typestore(Stores.LATEST)


def _types_of(topic: Topic, name: str) -> Typestore:
    if not topic.definition:
        if name not in standard_types().types:
            raise UsageError(
                f"the bag lacks the definition of {name}. Record with `-s mcap`, which stores it"
            )
        return standard_types()
    store, types = get_typestore(Stores.EMPTY), dict[str, Any]()
    try:
        if topic.is_idl:
            for part in filter(str.strip, re.split(r"={80}\nIDL: .*\n", topic.definition)):
                types |= get_types_from_idl(part)
        else:
            types = get_types_from_msg(topic.definition, name)
        store.register(types)
        store.get_msgdef(name)
    except (TypesysError, KeyError, RecursionError, SyntaxError, AssertionError) as error:
        raise UsageError(f"its definition of {name} cannot be read: {str(error)[:200]}") from None
    for part in types.keys() & standard_types().types.keys() if name in _INTERPRETED else ():
        if not set(standard_types().fielddefs[part][1]) <= set(types[part][1]):
            raise UsageError(f"its {part} is not the standard one")
    return store


def _from_cdr(store: Typestore, name: str, data: bytes) -> Any:
    """rclpy leaves spare bytes after a message with empty arrays, which rosbags refuses."""
    for spare in range(0, _MOST_SPARE + 1, 4):
        with suppress(SerdeError):
            return store.deserialize_cdr(data[: len(data) - spare], name)
    return store.deserialize_cdr(data, name)  # for its error


def decoder(topic: Topic) -> Callable[[bytes], Any]:
    if topic.encoding == "json":
        return partial(json.loads, object_hook=lambda fields: SimpleNamespace(**fields))
    if topic.encoding not in ("cdr", "ros1"):
        raise UsageError(f"its messages are in {topic.encoding!r}, and not in CDR, ROS 1 or JSON")
    # rosbags writes a type's name into the source of its class.
    if not re.fullmatch(r"[A-Za-z]\w*(/[A-Za-z]\w*){2}", name := type_name(topic.type), re.ASCII):
        raise UsageError(f"{name[:200]!r} is not the name of a message type")
    store = _types_of(topic, name)
    if topic.encoding == "ros1":
        return partial(store.deserialize_ros1, typename=name)
    return partial(_from_cdr, store, name)
