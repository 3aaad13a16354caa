import configparser
import importlib
import re

import pytest

from tests.processes import ROOT

PUBLIC = ["", ".numpy", ".random", ".ops", ".db", ".bio", ".physics", ".linalg", ".graph", ".storage"]
DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_exported_name_exists(name):
    module = importlib.import_module(f"tpuapps{name}")
    assert module.__all__
    assert [export for export in module.__all__ if not hasattr(module, export)] == []


def test_the_documents_name_only_extras_that_exist():
    metadata = configparser.ConfigParser()
    metadata.read(ROOT / "setup.cfg")
    text = "\n".join(path.read_text() for path in DOCUMENTS)
    named = {
        extra for group in re.findall(r"(?:\"\.|tpuapps)\[([\w,]+)\]", text) for extra in group.split(",")
    }
    assert named
    assert named <= set(metadata["options.extras_require"])


def test_nothing_installs_the_unpublished_package_by_bare_name():
    sources = [*DOCUMENTS, *ROOT.glob("notebooks/*"), *ROOT.glob("tpuapps/**/*.py")]
    bare = re.compile(r"pip install (?:-\S+ )*[\"']?tpuapps(?:\[[\w,]+\])?(?![\w\[\-]| @)")
    assert [path.name for path in sources if bare.search(path.read_text())] == []


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_links_between_documents_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+\.\w+)(?:#[\w-]*)?\)", path.read_text())
    assert [target for target in targets if not (path.parent / target).exists()] == []
