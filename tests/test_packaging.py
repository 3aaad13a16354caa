import configparser
import importlib.metadata
import os
import re

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.processes import ROOT, run_python
from tpuapps import versions

DOCUMENTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SETUP = configparser.ConfigParser()
SETUP.read(ROOT / "setup.cfg")
# `.ci/run` installs these at their lower bounds. The extra "test" holds those that add features.
EXTRAS = ("test", "energy", "docs")


def lower_bounds(*extras):
    """Those of the default install and of these extras, by import name."""
    texts = [
        SETUP["options"]["install_requires"],
        *(SETUP["options.extras_require"][name] for name in extras),
    ]
    return {
        requirement.name.replace("-", "_"): {one.operator: one.version for one in requirement.specifier}[">="]
        for requirement in map(Requirement, "".join(texts).split())
        if requirement.specifier
    }


def test_the_code_checks_the_declared_bounds():
    assert versions.OLDEST.items() <= lower_bounds(*EXTRAS, "cuda", "tpu").items()
    unchecked = {name for name, _ in lower_bounds().items() - versions.OLDEST.items()}
    assert unchecked == {"beautifulsoup4", "tqdm"}  # what is used of these has not changed in years


@pytest.mark.skipif(not os.environ.get("TPUAPPS_TEST_LOWEST"), reason="for CI's environment of lower bounds")
def test_the_lowest_environment_has_the_very_bounds():
    """A resolver passes over a bound that conflicts with another, and would leave it untested."""
    bounds = {name: Version(version) for name, version in lower_bounds(*EXTRAS).items()}
    assert {name: Version(importlib.metadata.version(name)) for name in bounds} == bounds


@pytest.mark.parametrize(
    ("package", "version", "call"),
    [
        ("sqlglot", "25.20.2", "ta.db.sql('SELECT 1')"),
        ("jax", "0.4.38", "ta.configure(backend='jax'); ta.numpy.ones(1)"),
        ("tensorflow", "2.9.1", "ta.configure(backend='tensorflow'); ta.numpy.ones(1)"),
        ("numba", "0.60.0rc1", "ta.bio.scores('W', 'W', strategy='native')"),
        ("pandas", "1.5.3", ""),
    ],
)
def test_a_package_that_is_too_old_is_named(tmp_path, package, version, call):
    (tmp_path / f"{package}.py").touch()
    (record := tmp_path / f"{package}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        try:
            import tpuapps as ta; {call}
        except ImportError as error:
            print(error)
    """
    assert f'finds {version}. Run `pip install "{package}>=' in run_python(script).stdout


def test_the_documents_name_only_extras_that_exist():
    text = "\n".join(path.read_text() for path in DOCUMENTS)
    named = {
        extra for group in re.findall(r"(?:\"\.|tpuapps)\[([\w,]+)\]", text) for extra in group.split(",")
    }
    assert named
    assert named <= set(SETUP["options.extras_require"])


def test_nothing_installs_the_unpublished_package_by_bare_name():
    sources = [*DOCUMENTS, *ROOT.glob("notebooks/*"), *ROOT.glob("tpuapps/**/*.py")]
    bare = re.compile(r"pip install (?:-\S+ )*[\"']?tpuapps(?:\[[\w,]+\])?(?![\w\[\-]| @)")
    assert [path.name for path in sources if bare.search(path.read_text())] == []


@pytest.mark.parametrize("path", DOCUMENTS, ids=lambda path: path.name)
def test_links_between_documents_lead_somewhere(path):
    targets = re.findall(r"\]\((?!https?:|#)([\w./-]+\.\w+)(?:#[\w-]*)?\)", path.read_text())
    written = [target for target in targets if not target.startswith("reference/")]  # MkDocs makes those
    assert [target for target in written if not (path.parent / target).exists()] == []
