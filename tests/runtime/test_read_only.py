"""A read-only install and no home folder, as in a container."""

import os
import shutil

import pytest

from tests.processes import ROOT, run_python
from tpuapps.backends.caches import cache_folder

KERNEL = """
from tpuapps.runtime.native import kernel

@kernel()
def double(x):
    return 2 * x
"""


@pytest.mark.exhaustive
def test_native_strategies_compile_with_nowhere_to_cache(tmp_path):
    pytest.importorskip("numba")
    # Permissions do not stop root, but nobody can make a folder where a file is.
    shutil.copytree(ROOT / "tpuapps", tmp_path / "tpuapps", ignore=shutil.ignore_patterns("__pycache__"))
    for package in tmp_path.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        import numpy as np
        from tpuapps import bio, physics
        from tpuapps.physics.stepping.native import sweep as native
        assert native.__file__.startswith(sys.path[0])
        print(bio.scores("WWW", "AWWWA", strategy="native"))
        shot = dict(velocity=np.ones((9, 9)), dx=1, duration=1, initial=np.eye(9), boundary="periodic")
        native, plain = (physics.wave(**shot, strategy=name).u for name in ("native", "auto"))
        np.testing.assert_allclose(native, plain, atol=1e-6)
    """
    done = run_python(script, HOME=os.devnull, XDG_CACHE_HOME=os.devnull, NUMBA_CACHE_DIR="")
    assert done.stdout == "[[33]]\n"  # BLOSUM62 gives 11 for W


@pytest.mark.exhaustive
def test_native_code_is_cached_where_it_can_be_and_an_unusable_cache_costs_a_compilation(tmp_path):
    pytest.importorskip("numba")
    (tmp_path / "kernels.py").write_text(KERNEL)
    script = f"""
        sys.path.insert(0, {str(tmp_path)!r})
        from kernels import double
        print(double(21), len(double.stats.cache_hits))
    """
    assert [run_python(script, NUMBA_CACHE_DIR="").stdout for _ in range(2)] == ["42 0\n", "42 1\n"]
    (index,) = tmp_path.rglob("*.nbi")
    index.unlink()
    index.mkdir()
    assert run_python(script, NUMBA_CACHE_DIR="").stdout == "42 0\n"


def test_without_a_home_no_cache_is_made_in_the_working_folder(monkeypatch):
    pwd = pytest.importorskip("pwd")
    for variable in ("HOME", "XDG_CACHE_HOME", "TPUAPPS_CACHE_DIR"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert cache_folder() is None
