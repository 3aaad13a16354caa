"""The Python examples in these documents run as they stand."""

import re

import pytest

from tests.processes import ROOT, run_python


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/architecture.md",
        "docs/runtime.md",
        "docs/compilers.md",
        "docs/profiles.md",
        "docs/linear-algebra.md",
        "docs/graphs.md",
        "docs/operators.md",
    ],
)
def test_examples_run(name):
    blocks = re.findall(r"^```python\n(.*?)^```", (ROOT / name).read_text(), re.DOTALL | re.MULTILINE)
    assert blocks
    run_python("\n".join(blocks))
