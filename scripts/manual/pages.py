"""Copies the Markdown pages into Sphinx's source folder, at the paths they have in the repository.

The pages are written for a git forge, where a link may lead to any file or folder. Each such
target becomes a page of the site, so that the site needs no forge to point at.
"""

import os
import re
import shutil
from pathlib import Path

# Code is matched too, so that what looks like a link inside it is passed over.
_CODE_OR_LINK = re.compile(
    r"^ *```.*?^ *```|`[^`\n]*`|(?<=\]\()(?P<target>[^\s():#]+)(?=[)#])", re.M | re.S
)
_IMAGES = {".gif", ".jpg", ".png", ".svg"}
_LANGUAGES = {
    **{".c": "c", ".h": "c", ".cpp": "cpp", ".hpp": "cpp", ".py": "python", ".json": "json"},
    **{".toml": "toml", ".xml": "xml", ".yaml": "yaml", ".yml": "yaml", ".conf": "nginx"},
    **{"CMakeLists.txt": "cmake", ".cmake": "cmake"},
}
_UNLISTED = "---\norphan: true\nnosearch: true\n---\n"


def gather(root: Path, source: Path) -> None:
    site = _Site(root, source)
    for page in [*root.glob("*.md"), *root.glob("docs/*.md")]:
        site.add(page)


def _text_of(file: Path) -> str | None:
    """None for a binary file."""
    try:
        text = file.read_text(encoding="utf-8")
    except UnicodeDecodeError:
        return None
    return None if "\0" in text else text


class _Site:
    def __init__(self, root: Path, source: Path) -> None:
        self._root, self._source = root.resolve(), source
        self._places: dict[Path, Path] = {}

    def add(self, path: Path) -> Path:
        """Puts a file or a folder into the site, with all that it links to. Returns its place."""
        path = path.resolve()
        if path in self._places:
            return self._places[path]
        name = path.relative_to(self._root)
        text = self._listing(path) if path.is_dir() else _text_of(path)
        is_page = path.suffix == ".md" and name.parent in (Path(), Path("docs"))
        if text is None or path.suffix in _IMAGES:
            self._places[path] = place = self._new_place(name)
            shutil.copyfile(path, place)
        elif is_page:
            is_home = name == Path("README.md")
            self._places[path] = place = self._new_place(Path("index.md") if is_home else name)
            place.write_text(self._relinked(text, path.parent, place))
        else:
            # Web servers hide folders whose names start with a dot.
            visible = "/".join(part.lstrip(".") for part in name.parts)
            self._places[path] = place = self._new_place(Path("files", f"{visible}.md"))
            language = _LANGUAGES.get(path.name) or _LANGUAGES.get(path.suffix, "text")
            body = (
                self._relinked(text, path, place)
                if path.is_dir()
                else f"``````{{code-block}} {language}\n:force:\n\n{text}\n``````"
            )
            place.write_text(f"{_UNLISTED}# `{name}`\n\n{body}\n")
        return place

    def _new_place(self, name: Path) -> Path:
        place = self._source / name
        place.parent.mkdir(parents=True, exist_ok=True)
        return place

    @staticmethod
    def _listing(folder: Path) -> str:
        entries = sorted(e for e in folder.iterdir() if not e.name.startswith((".", "__pycache__")))
        shown = (e for e in entries if not (e.is_dir() and e.name == "build"))
        return "\n".join(f"- [`{e.name}{'/' * e.is_dir()}`]({e.name})" for e in shown)

    def _relinked(self, text: str, folder: Path, place: Path) -> str:
        def relink(match: re.Match[str]) -> str:
            target = (folder / match["target"]).resolve() if match["target"] else None
            if not (target and target.exists() and target.is_relative_to(self._root)):
                return match[0]  # Sphinx reports a link that leads nowhere
            return os.path.relpath(self.add(target), place.parent)

        return _CODE_OR_LINK.sub(relink, text)
