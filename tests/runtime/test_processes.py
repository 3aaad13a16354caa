"""Long-lived, forked and spawned processes."""

import functools
import gc
import subprocess
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
import tpuapps.numpy as tnp
from tests import processes
from tpuapps import db, ops
from tpuapps.runtime import compiled, mapping, programs
from tpuapps.runtime.tracing import graphs

SCRIPT = """
    import multiprocessing, sys
    import numpy as np
    import tpuapps as ta, tpuapps.numpy as tnp
    from tpuapps import ops

    @ta.jit
    def squares(x):
        return tnp.sum(x * x)

    def product(seed):
        a = np.random.default_rng(seed).integers(2**20, size=(300, 300))
        with ta.profile() as profile:
            assert (ops.matmul(a, a, strategy="matmul") == a @ a).all()
        return profile.steps[0].backend

    def in_forked_child(seed):
        assert np.asarray(on_device).tolist() == [0, 1, 2]
        with ta.config(plan_for="tpu-v5e"), ta.profile() as profile:
            assert ops.cumsum(np.arange(4)).tolist() == [0, 1, 3, 6]
        assert "forked after" in profile.steps[0].reason
        refusals = []
        for options in ({"backend": sys.argv[1]}, {"strict": True}):
            try:
                with ta.config(**options):
                    squares(np.arange(4))
            except ta.DeviceError as error:
                refusals.append('get_context("spawn")' in str(error))
        return product(seed), refusals

    if __name__ == "__main__":
        with ta.config(backend=sys.argv[1]):
            on_device = tnp.arange(3)
            assert squares(np.arange(4)) == 14
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(in_forked_child, range(2)).get(120) == [("numpy", [True, True])] * 2
            assert pool.map_async(squares, [np.arange(4), np.arange(3)]).get(120) == [14, 5]
        assert squares(on_device) == 5
        if sys.argv[1] == "jax":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert pool.map(squares, [np.arange(4)]) == [14]
                assert pool.map(product, [0]) == ["jax"]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not fork")
def test_workers_of_multiprocessing_answer_and_never_hang(framework, tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(SCRIPT))
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", framework],
        env=processes.environment(),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr


def test_cloudpickle_copies_a_scripts_compiled_function(tmp_path):
    pytest.importorskip("cloudpickle")
    path = str(tmp_path / "function")
    saving = f"""
        import cloudpickle, pathlib, tpuapps as ta
        @ta.jit(static_argnames="by")
        def scaled(x, by):
            return x * by if by else x
        pathlib.Path({path!r}).write_bytes(cloudpickle.dumps(scaled))
    """
    loading = f"import pickle; print(pickle.load(open({path!r}, 'rb'))(4, 3))"
    processes.run_python(saving)
    assert processes.run_python(loading, TPUAPPS_BACKEND="numpy").stdout == "12\n"


def test_a_thousand_changing_shapes_keep_no_more_objects(monkeypatch):
    caches = [
        (programs, "cache"),
        (compiled, "_fixed_numbers"),
        (compiled, "_verdicts"),
        (mapping, "_footprints"),
    ]
    for module, name in caches:  # so that they are full after the first shapes
        monkeypatch.setattr(module, name, programs.BoundedCache(16))
    monkeypatch.setattr(graphs, "_result_specs", functools.lru_cache(16)(graphs._result_specs.__wrapped__))
    grid = np.random.default_rng(0).random((400, 9))
    frame = pd.DataFrame({"k": np.arange(400) % 7, "v": 1})
    double = ta.jit(lambda x: x * 2)
    calls = [
        lambda n: db.groupby(frame[:n], "k")["v"].sum(strategy="scatter"),
        lambda n: ops.matmul(grid[:n], grid[:9], strategy="matmul"),
        lambda n: ta.map_batches(tnp.negative, grid[:n]),
        lambda n: double(grid[:n]),
    ]

    def blocks_after(sizes):
        for n in sizes:
            for call in calls:
                call(n)
        gc.collect()
        return sys.getallocatedblocks()

    with ta.config(backend="numpy"):
        settled = blocks_after(range(20, 150))
        assert blocks_after(range(150, 400)) - settled < 1000
