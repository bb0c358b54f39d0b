"""Keeps passwords, local paths and user names out of a file that is going to be handed on."""

import re
from collections.abc import Collection, Mapping

import onnx

from td3_serve._shared.errors import UsageError, did_you_mean, listing
from td3_train._envs.arguments import EnvArguments, names_a_secret
from td3_train._exporters import walk
from td3_train._reporter import say

_SOURCE = "td3.source."
_ARGUMENT = "env_kwargs."
_PRIVATE_TEXT = re.compile(
    r"(?<![\w./<-])(?:~\w*|/[\w.@-]++)/\w|/(?:home|Users|root)/|file://"  # a path from the root
    r"|(?<!\w)[A-Za-z]:(?:\\++|/)[\w.]{2}|(?<![\w\\])\\{2,4}[\w.-]++\\"  # the same on Windows
    r"|://[^/\s@]++@"  # a login in a URL
    r"|(?i:password|passwd|secret|token|api_?key)[\\\"']*+\s*+[:=]"
    r"|(?i:--[\w-]{0,40}(?:password|passwd|secret|token|key)\s|\bbearer\s)"  # on a command line
)
_PERSONAL_KEY = re.compile(r"(?i)(?<![a-z])(author|owner|entity|host(name)?)(?![a-z])")
_PATH_KEY = re.compile(r"(?i)(path|dir|directory|folder|file)$")


def _is_private(key: str, text: str) -> bool:
    """Of another exporter's metadata. Most of it is joint names and gains, which a robot needs."""
    return bool(
        names_a_secret(key)
        or _PERSONAL_KEY.search(key)
        or _PRIVATE_TEXT.search(text)
        or (_PATH_KEY.search(key) and re.search(r"[/\\]", text))
    )


def remove_secrets(
    model: onnx.ModelProto, entries: Mapping[str, str], keep: Collection[str] = ()
) -> dict[str, str]:
    """Take them out of `model`, and return its contract's `entries` without them.

    `keep` has the user's exceptions: `env_kwargs.KEY`, or a key of the other metadata.
    """
    arguments = EnvArguments.of({key.removeprefix(_SOURCE): text for key, text in entries.items()})
    others = [entry for entry in model.metadata_props if not entry.key.startswith("td3.")]
    names = [*(_ARGUMENT + name for name in arguments.values), *(entry.key for entry in others)]
    for name in sorted(set(keep) - set(names)):
        raise UsageError(f"--keep: the source holds no {name!r}.{did_you_mean(name, names)}")

    public = arguments.without_secrets([n for n in arguments.values if _ARGUMENT + n in keep])
    removed = [_ARGUMENT + name for name in arguments.values if name not in public.values]
    for entry in others:
        if entry.key not in keep and _is_private(entry.key, entry.value):
            removed.append(entry.key)
            model.metadata_props.remove(entry)
    if removed:
        say(f"Left out {listing(removed)}, which may hold a secret or a local path")
    model.ClearField("doc_string")
    walk.remove_notes(model.graph)
    return {**entries, **{_SOURCE + key: text for key, text in public.entries().items()}}
