"""Random pandas calls on small tables. Each function gives the call and a line that describes it."""

import numpy as np
import pandas as pd

from tests.db.helpers import PANDAS_3, POOLS, column

METHODS = {
    **{name: {"min_count": [0, 1, 2]} for name in ("sum", "prod", "min", "max", "first", "last")},
    **{name: {"ddof": [0, 1, 2]} for name in ("var", "std")},
    **{name: {} for name in ("count", "size", "mean", "median", "any", "all", "idxmin", "idxmax", "cumsum")},
    "nunique": {"dropna": [True, False]},
    "cumcount": {"ascending": [True, False]},
    "quantile": {
        "q": [0.5, 0.3, [0, 0.25, 0.75, 1]],
        "interpolation": ["linear", "lower", "higher", "nearest", "midpoint"],
    },
}
HOWS = ["inner", "left", "right", "outer", *(["left_anti", "right_anti"] if PANDAS_3 else [])]


def pick(random, choices):
    return choices[random.integers(len(choices))]


def flags(random, *names):
    return {name: bool(random.integers(2)) for name in names}


def key_names(random):
    pool = pick(random, [list(POOLS), ["int8", "int16", "int64", "uint8", "bool"]])
    return [pick(random, pool) for _ in range(pick(random, [1, 1, 2, 3]))]


def table(random, names, prefix, rows):
    return pd.DataFrame({f"{prefix}{place}": column(name, rows, random) for place, name in enumerate(names)})


def random_groupby(random):
    rows, keys = pick(random, [0, 1, 4, 12, 12, 30]), key_names(random)
    method = pick(random, list(METHODS))
    # In float64, huge values cancel or overflow differently in each order of the rows.
    inexact = method in ("var", "std", "cumsum", "mean")
    usable = [name for name in POOLS if not (inexact and name in ("wide", "uint64"))]
    if method == "median" and not PANDAS_3:  # pandas 2 takes NaT for a time here
        usable = [name for name in usable if POOLS[name].dtype.kind not in "mM"]
    values = [pick(random, usable)] * pick(random, [1, 2]) + [pick(random, usable)] * pick(random, [0, 0, 1])
    frame = table(random, keys, "k", rows).join(table(random, values, "v", rows))
    frame.index = frame.index[::-1] * 2
    options = flags(random, "sort", "dropna", "observed", "as_index")
    arguments = {name: pick(random, choices) for name, choices in METHODS[method].items()}
    if PANDAS_3 and method in ("sum", "prod", "mean", "median", "var", "min", "max"):
        arguments["skipna"] = random.integers(4) > 0
    is_series, style = random.integers(2), pick(random, ["method", "method", "agg", "transform"])

    def call():
        groups = frame.groupby(list(frame.columns[: len(keys)]), **options)
        groups = groups["v0"] if is_series else groups
        if style == "method" or method in ("quantile", "cumcount"):
            return getattr(groups, method)(**arguments)
        if style == "agg" and method != "cumsum":
            return groups.agg([method, "count" if method == "size" else "size"])
        return groups.transform(method, **arguments)

    return (
        call,
        f"{method} {style} {arguments} of {values} (series: {is_series}) by {keys} {options}, {rows} rows",
    )


def random_merge(random):
    keys = key_names(random)
    others = [name if random.integers(5) else pick(random, list(POOLS)) for name in keys]
    lengths = [pick(random, [0, 1, 3, 3, 5, 5, 12, 12]) for _ in range(2)]
    left, right = (
        table(random, names, "k", rows).join(
            table(random, ["int64", "bool", pick(random, list(POOLS))], "v", rows)
        )
        for names, rows in zip((keys, others), lengths, strict=True)
    )
    on = list(left.columns[: len(keys)])
    if random.integers(3) == 0:
        right = right.drop_duplicates(on)
    options = {"how": pick(random, HOWS), **flags(random, "sort", "indicator")}
    style = pick(random, ["on", "on", "on", "renamed", "left_index", "right_index", "indexes", "cross"])
    if style == "renamed":
        right = right.rename(columns=str.upper)
        options |= {"left_on": on, "right_on": [name.upper() for name in on]}
    if style in ("left_index", "indexes"):
        left, options["left_index"] = left.set_index(on), True
    if style in ("right_index", "indexes"):
        right, options["right_index"] = right.set_index(on), True
    extra = {
        "on": {"on": on},
        "left_index": {"right_on": on},
        "right_index": {"left_on": on},
        "cross": {"how": "cross"},
    }
    options |= extra.get(style, {})
    if not PANDAS_3 and options["how"] == "inner":  # pandas 2 sometimes breaks its own order
        options["sort"] = True
    return lambda: pd.merge(
        left, right, **options
    ), f"{style} {options} on {keys} and {others}, {lengths} rows"


def random_summary(random):
    rows, keys = pick(random, [1, 4, 12, 30]), [pick(random, list(POOLS)) for _ in range(2)]
    frame = table(random, [*keys, pick(random, ["int8", "float64", "Int8"])], "c", rows)
    counting = flags(random, "normalize", "sort", "ascending", "dropna")
    pivoting = flags(random, "margins", "dropna")
    function = pick(random, ["sum", "mean", "count", "max", ["min", "median"]])
    calls = {
        "series": lambda: frame["c0"].value_counts(**counting),
        "frame": lambda: frame.value_counts(["c0", "c1"], **counting),
        "grouped": lambda: frame.groupby("c0", observed=True)["c1"].value_counts(**counting),
        "pivot_table": lambda: frame.pivot_table("c2", "c0", "c1", function, **pivoting),
        "crosstab": lambda: pd.crosstab(
            frame["c0"], frame["c1"], normalize=counting["normalize"], **pivoting
        ),
    }
    style = pick(random, list(calls))
    return calls[style], f"{style} of {keys} {counting} {pivoting} {function}, {rows} rows"


def random_window(random):
    rows, keys = pick(random, [1, 4, 12, 30]), key_names(random)
    style = pick(random, ["head", "tail", "rank", "rank", "shift", "diff", "rolling", "rolling"])
    usable = list(POOLS) if style != "rolling" else ["int8", "float32", "float64", "Int8", "bool"]
    function, is_series = pick(random, ["sum", "mean", "min", "max", "count", "std"]), random.integers(2)
    if style == "rolling" and function == "std":  # pandas' running sums keep the error of a large value
        usable = ["int64", "bool"]
    values = [pick(random, usable)] * pick(random, [1, 2])
    frame = table(random, keys, "k", rows).join(table(random, values, "v", rows))
    frame.index = frame.index[::-1] * 2 if random.integers(2) else frame.index
    options = {**flags(random, "sort", "dropna", "as_index"), "observed": random.integers(4) > 0}
    arguments = {"n" if style in ("head", "tail") else "periods": pick(random, [-2, -1, 0, 1, 2])}
    if style == "rank":
        arguments = flags(random, "ascending", "pct") | {
            "method": pick(random, ["average", "min", "max", "first", "dense"]),
            "na_option": pick(random, ["keep", "top", "bottom"]),
        }
    if style == "rolling":
        options |= {"dropna": bool(frame.iloc[:, : len(keys)].notna().all(axis=1).any()), "as_index": True}
        arguments = flags(random, "center") | {
            "window": pick(random, [2, 3, 4]),
            "min_periods": pick(random, [None, 0, 1, 2]),
            "closed": pick(random, [None, "left", "both", "neither"]),
        }

    def call():
        groups = frame.groupby(list(frame.columns[: len(keys)]), **options)
        result = getattr(groups["v0"] if is_series else groups, style)(**arguments)
        return getattr(result, function)() if style == "rolling" else result

    return call, f"{style} {function} {arguments} of {values} ({is_series}) by {keys} {options}, {rows} rows"


def random_choice_of_rows(random):
    rows, keys = pick(random, [1, 4, 12, 30]), key_names(random)
    frame = table(random, keys, "k", rows).assign(row=range(rows))
    frame.index = frame.index[::-1] * 2
    by, n = list(frame.columns[:-1]), int(random.integers(1, 6))
    sorting = {
        "kind": pick(random, ["stable", "stable", "quicksort"]),
        "na_position": pick(random, ["first", "last"]),
    }
    up = [bool(flag) for flag in random.integers(2, size=len(by))]
    keep, end = pick(random, ["first", "last", False]), pick(random, ["nlargest", "nsmallest"])
    members = [*column(pick(random, [keys[0], keys[0], pick(random, list(POOLS))]), 2, random)]
    calls = {
        "sort": lambda: frame.sort_values(by, ascending=up, **sorting),
        "sort one": lambda: frame["k0"].sort_values(ascending=up[0], **sorting),
        "ends": lambda: getattr(frame, end)(n, by, keep or "all"),
        "drop_duplicates": lambda: frame.drop_duplicates(by, keep=keep),
        "isin": lambda: frame["k0"].isin(members),
    }
    style = pick(random, list(calls))
    return calls[style], f"{style} by {keys} {sorting} {up} {end} {n} {keep} {members}, {rows} rows"


def random_asof(random):
    by, dtype = key_names(random)[: random.integers(3)], pick(random, ["int64", "float64", "uint8", "M8[s]"])
    left, right = (
        table(random, by, "k", rows)
        .reindex(range(rows))
        .assign(t=np.sort(random.integers(12, size=rows)).astype(dtype), row=range(rows))
        for rows in (pick(random, [0, 1, 9, 20]), pick(random, [0, 1, 9, 20]))
    )
    options = flags(random, "allow_exact_matches") | {
        "direction": pick(random, ["backward", "forward", "nearest"]),
        "tolerance": pick(random, [None, pd.Timedelta(seconds=2) if dtype == "M8[s]" else 2]),
        "by": list(left.columns[: len(by)]) or None,
    }
    return lambda: pd.merge_asof(left, right, on="t", **options), f"{options} on {dtype} by {by}"
