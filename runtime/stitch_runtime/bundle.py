"""Loads a generated module that one Python file holds as text. Exported files call `unpack`."""

from collections.abc import Mapping
from typing import Any

from stitch_runtime import cache
from stitch_runtime.importing import import_file
from stitch_runtime.support import write_atomically


def unpack(files: Mapping[str, str], wrapper: str, name: str) -> Any:
    """The generated class `name` of the file `wrapper`, which is among `files`."""
    folder = cache.folder("bundles") / cache.digest(*files, *files.values())
    data = {folder / path: text.encode(errors="surrogateescape") for path, text in files.items()}
    whole = {path for path in data if path.is_file() and path.read_bytes() == data[path]}
    write_atomically({path: data[path] for path in data.keys() - whole})
    return getattr(import_file(folder / wrapper), name)
