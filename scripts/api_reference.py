"""An MkDocs hook that makes the API reference, a page for each public module.

It reads the imported objects and not the source, since many functions are made by other functions.
"""

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

sys.path.insert(0, str(Path(__file__).parents[1]))  # MkDocs loads a hook by its path

from scripts import public_api

_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def _entry(heading: str, name: str, value: Any) -> Iterator[str]:
    yield f"{heading} `{name}`"
    if inspect.isroutine(value) or (public_api.is_ours(value) and public_api.is_constructed(value)):
        yield f"```python\n{name.rpartition('.')[2]}{public_api.signature(value)}\n```"
    if inspect.isroutine(value) or public_api.is_ours(value):
        yield _EXAMPLE.sub(r"```python\n\g<0>\n```", inspect.getdoc(value) or "")


def _section(name: str, value: Any) -> Iterator[str]:
    yield from _entry("##", name, value)
    if inspect.isclass(value) and public_api.is_ours(value):
        members = {key: member for key, member in public_api.members(value).items() if key[0] != "_"}
        methods = [key for key in members if inspect.isroutine(getattr(value, key, None))]
        if attributes := [f"`{key}`" for key in members if key not in methods]:
            yield f"Attributes: {', '.join(attributes)}."
        for method in methods:
            yield from _entry("###", f"{name}.{method}", getattr(value, method))


def on_files(files: Any, config: Any) -> Any:
    pages: dict[str, list[str]] = defaultdict(list)
    for path, value in public_api.exports():
        module, _, name = path.rpartition(".")
        pages[module] += _section(name, value)
    for module, blocks in pages.items():
        text = "\n\n".join([f"# {module}", inspect.getdoc(sys.modules[module]) or "", *blocks])
        files.append(File.generated(config, f"reference/{module}.md", content=text))
    return files
