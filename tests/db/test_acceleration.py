import pickle
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tpuapps as ta
from tests.db.helpers import check
from tpuapps import backends, cli, db
from tpuapps.db.pandas.routing import observed
from tpuapps.runtime import explainable
from tpuapps.runtime.planning import planner

TABLE = pd.DataFrame({"k": [2, 1, 2], "v": [1.0, 2.0, 4.0]})


def strategies(call=lambda: TABLE.groupby("k")["v"].sum()):
    with ta.profile() as profile:
        call()
    return ["host" if name == "host" else "engine" for name in chosen(profile.steps)[:1]]


def chosen(steps):
    return [step.strategy for step in steps if step.strategy not in ("program", "encode")]


def functions_of_pandas():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("pandas.core")]
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {
        (id(owner), name): value
        for owner in modules + classes
        for name, value in vars(owner).items()
        if callable(value)
    }


def test_leaving_restores_pandas_exactly_even_after_an_error():
    before = functions_of_pandas()
    with pytest.raises(ZeroDivisionError), db.accelerate(0):
        with db.accelerate():
            assert strategies() == ["host"]
        assert strategies() == ["engine"]
        assert functions_of_pandas() != before
        raise ZeroDivisionError
    after = functions_of_pandas()
    assert all(after[key] is value for key, value in before.items())
    assert strategies() == []


def first_strategy(call, *args, **kwargs):
    with db.accelerate(), ta.config(backend="jax" if backends.is_installed("jax") else "tensorflow"):
        return chosen(ta.explain(explainable(lambda: call(*args, **kwargs))).steps)[0]


def test_the_saving_on_hashing_is_shared_among_the_steps_of_a_group_by():
    rows = np.arange(2_000_000)
    table = pd.DataFrame({"k": rows * 7 % 1009, "v": rows, "w": rows})
    assert first_strategy(table.groupby("k").v.agg, "sum") == "scatter"
    assert first_strategy(table.groupby("k").agg, a=("v", "sum"), b=pd.NamedAgg("w", "max")) == "scatter"
    assert first_strategy(table.groupby("k").agg, ["idxmax", "std", "sum", "mean", "min", "max"]) == "host"
    assert first_strategy(table.groupby("k").agg, {"v": ["sum", "sem"]}) == "host"
    assert first_strategy(table.groupby("k").v.transform, "sum") == "host"


@pytest.mark.parametrize("keys, expected", [("shuffled", "gather"), ("sorted", "host"), ("twice", "host")])
def test_a_merge_leaves_pandas_only_for_lookups_that_it_would_hash(keys, expected):
    shuffled = np.random.default_rng(0).permutation(500_000)
    table = pd.DataFrame(
        {"k": {"shuffled": shuffled, "sorted": np.sort(shuffled), "twice": shuffled & -2}[keys]}
    )
    assert first_strategy(table.merge, table, on="k") == expected


def test_small_calls_skip_the_planner_unless_a_setting_could_change_its_choice(monkeypatch):
    asked, decide = [], planner.decide
    monkeypatch.setattr(planner, "decide", lambda name, *rest: asked.append(name) or decide(name, *rest))
    with db.accelerate():
        TABLE.merge(TABLE, on="k").groupby("k").agg(["sum", "max"])
    assert db.groupby(TABLE, "k").v.sum().tolist() == [2, 5]
    assert asked == []
    with ta.config(backend="numpy", plan_for="tpu-v5e"):
        assert db.groupby(TABLE, "k").v.sum().tolist() == [2, 5]
    assert "db.query" in asked
    with ta.config(strict=True), pytest.raises(ta.UnsupportedError, match="callable"):
        db.groupby(TABLE, "k").v.agg(lambda values: 0)


def test_min_rows_is_a_threshold():
    for min_rows, expected in [(3, "engine"), (4, "host")]:
        with db.accelerate(min_rows):
            assert strategies() == [expected]
    with pytest.raises(ValueError, match="min_rows"):
        db.accelerate(-1)


def test_results_are_real_pandas_objects(backend):
    with db.accelerate(0):
        merged = TABLE.merge(TABLE, on="k")
        copies = pickle.loads(pickle.dumps((merged, pd.Timestamp("2020"), merged.groupby("k"))))
    assert type(merged) is pd.DataFrame
    pd.testing.assert_frame_equal(copies[0], TABLE.merge(TABLE, on="k"))
    assert copies[1] == pd.Timestamp("2020")
    assert copies[2].size().tolist() == [1, 4]


def test_the_switch_reaches_other_threads_and_single_calls_do_not():
    def work(number):
        table = TABLE.assign(v=TABLE.v * number)
        check(db.groupby(table, "k", strategy="scatter").v.sum, table.groupby("k").v.sum)
        return strategies()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(40))) == [[]] * 40
        with db.accelerate(0):
            assert pool.submit(strategies).result() == ["engine"]


def test_warnings_point_at_the_caller():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        db.merge(TABLE, pd.DataFrame({"k": [1.5]}), on="k")
    assert [warning.filename for warning in caught] == [__file__]


def test_the_notebook_extension():
    shell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell.instance()
    steps = []
    try:
        with observed(steps.append):
            shell.run_line_magic("load_ext", "tpuapps")
            shell.run_cell("import pandas as pd; counts = pd.Series([1, 1]).value_counts()").raise_error()
    finally:
        shell.run_line_magic("unload_ext", "tpuapps")
        shell.restore_sys_module_state()
        type(shell).clear_instance()
    assert [step.operation for step in steps] == ["db.value_counts"]
    assert shell.user_ns["counts"].tolist() == [2]
    assert strategies() == []


def test_run_gives_a_script_its_arguments_and_its_neighbours(tmp_path, capsys):
    (tmp_path / "beside_the_script.py").write_text("KEYS = [1, 1, 2]")
    script = tmp_path / "report.py"
    script.write_text(
        "import sys, pandas as pd, beside_the_script\n"
        "print(__name__, sys.argv[1:], pd.Series([1, 2, 4]).groupby(beside_the_script.KEYS).sum().tolist())"
    )
    assert cli.main(["run", "--min-rows", "0", "--profile", str(script), "-x", "--profile"]) == 0
    output = capsys.readouterr()
    assert output.out == "__main__ ['-x', '--profile'] [3, 4]\n"
    assert "db.aggregate" in output.err
    assert str(tmp_path) not in sys.path


def test_run_tells_a_failing_script_from_bad_input(tmp_path, capsys):
    script = tmp_path / "report.py"
    assert cli.main(["run", str(script)]) == 2
    assert capsys.readouterr().err == f"tpuapps run: {script}: No such file or directory\n"
    for text, error in [("raise ValueError('mine')", "ValueError: mine"), ("def", "SyntaxError")]:
        script.write_text(text)
        assert cli.main(["run", str(script)]) == 1
        message = capsys.readouterr().err
        assert error in message
        assert "runpy" not in message
    script.write_text("raise SystemExit(7)")
    with pytest.raises(SystemExit, match="7"):
        cli.main(["run", str(script)])


def test_a_lazy_query_asks_pandas_for_its_dtypes_unseen():
    table = pd.DataFrame({"k": [1, 2], "v": np.array([1, 2], np.uint16)})
    with db.accelerate():
        plan = db.lazy(table).merge(db.lazy(table[["k"]]), on="k").groupby("k").agg(t=("v", "max")).explain()
    assert {"db.join", "db.aggregate"} <= {step.operation for step in plan.steps}
