"""The spec that `--spec` and `--robot` give: a TOML file, or a vendor's YAML in translation."""

import shlex
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from td3_serve._shared.errors import UsageError
from td3_serve._shared.outputs import Output
from td3_train._importers.options import Options
from td3_train._reporter import say
from td3_train._spec.schema import Spec, checked_spec, read_spec


def _model(path: Path | None) -> Any:
    if path is None:
        return None
    from td3_serve._sim.model import load_model

    return load_model(path)


def _ranges(spec: Spec, model: Any, options: Options) -> dict[str, Any]:
    from td3_train._importers.robot import joint_ranges

    try:
        return joint_ranges(spec, model)
    except UsageError as error:
        raise UsageError(f"{options.spec} with {options.robot}: {error}") from None


def _translated(
    file: Path, config: Path, out: Path, options: Options
) -> tuple[Spec, Callable[[], None]]:
    from td3_train._importers.vendors import translate
    from td3_train._importers.vendors.translation import spec_text

    path = out.with_suffix(".spec.toml")
    output = Output(path, "spec", inputs=[config, options.robot], force=options.force)
    translation = translate(config, model := _model(options.robot))
    origin = f"{translation.vendor}'s {config.name}"

    notes = [f"From {origin}", *translation.notes]
    if question := translation.question:
        output.write(spec_text(translation.table, [*notes, f"Left open: {question}"]).encode())
        again = shlex.join(["td3", "import", str(file), "--spec", str(path), "-o", str(out)])
        raise UsageError(f"{config}: {question}.\nWrote that spec to {path}. Then run: {again}")
    if model:
        ranges = _ranges(checked_spec(translation.table, f"{config}, as a spec"), model, options)
        for term in (term for term in translation.table["observation"] if term["name"] in ranges):
            term["range"] = ranges[term["name"]]
    text = spec_text(translation.table, notes)

    def write() -> None:
        output.write(text.encode())
        say(f"Wrote {origin} as a spec to {path}. To change it, edit that and pass it as --spec")
        for note in translation.notes:
            say(note)

    # From the very text that the user gets.
    return checked_spec(tomllib.loads(text), f"{config}, as a spec"), write


def given_spec(file: Path, out: Path, options: Options) -> tuple[Spec, Callable[[], None]]:
    """With what to do once the import has succeeded."""
    if options.spec is None:
        if options.robot:
            raise UsageError("--robot completes a spec or a vendor's config, so it needs --spec")
        return Spec(), lambda: None
    if options.spec.suffix.lower() in (".yaml", ".yml"):
        return _translated(file, options.spec, out, options)
    spec = read_spec(options.spec)
    if model := _model(options.robot):
        ranges = _ranges(spec, model, options)
        terms = [
            term.model_copy(update={"range": ranges.get(term.name, term.range)})
            for term in spec.observation
        ]
        spec = spec.model_copy(update={"observation": terms})
    return spec, lambda: None
