import pytest

import tpuapps as ta


@pytest.fixture
def eager():
    """The NumPy backend, on which the kernels can meet many shapes without compiling."""
    with ta.config(backend="numpy"):
        yield
