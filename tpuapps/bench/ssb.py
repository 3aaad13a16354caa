"""The Star Schema Benchmark (O'Neil, O'Neil and Chen, 2009): a generator, and its 13 queries.

The generator follows the benchmark's distributions for the columns that the queries read. It is not the
reference `dbgen`, so answers are compared between programs and not with published ones.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

_NATIONS = {
    "AFRICA": ("ALGERIA", "ETHIOPIA", "KENYA", "MOROCCO", "MOZAMBIQUE"),
    "AMERICA": ("ARGENTINA", "BRAZIL", "CANADA", "PERU", "UNITED STATES"),
    "ASIA": ("CHINA", "INDIA", "INDONESIA", "JAPAN", "VIETNAM"),
    "EUROPE": ("FRANCE", "GERMANY", "ROMANIA", "RUSSIA", "UNITED KINGDOM"),
    "MIDDLE EAST": ("EGYPT", "IRAN", "IRAQ", "JORDAN", "SAUDI ARABIA"),
}
_MONTHS = np.array(["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"])
# Each dimension's key in lineorder, and its own.
_KEYS = {
    "date": ("lo_orderdate", "d_datekey"),
    "customer": ("lo_custkey", "c_custkey"),
    "supplier": ("lo_suppkey", "s_suppkey"),
    "part": ("lo_partkey", "p_partkey"),
}


def generate(scale: float = 1, seed: int = 0, *, orders: int | None = None) -> dict[str, pd.DataFrame]:
    """The five tables. Scale 1 has about six million lines; `orders` sets their number apart from the rest.

    >>> {name: len(table) for name, table in generate(0.01).items() if name != "lineorder"}
    {'date': 2557, 'customer': 300, 'supplier': 20, 'part': 2000}
    """
    if scale < 0.001:
        raise ValueError(f"ssb.generate: scale must be at least 0.001, not {scale}.")
    random = np.random.default_rng(seed)
    parts = round(200_000 * (scale if scale < 1 else math.floor(1 + math.log2(scale))))
    tables = {
        "date": _dates(),
        "customer": _businesses("c", "custkey", round(30_000 * scale), random),
        "supplier": _businesses("s", "suppkey", round(2_000 * scale), random),
        "part": _parts(parts, random),
    }
    return {"lineorder": _lines(orders or round(1_500_000 * scale), tables, random), **tables}


def _dates() -> pd.DataFrame:
    days = pd.date_range("1992-01-01", "1998-12-31")
    year, month = days.year.to_numpy(np.int64), days.month.to_numpy(np.int64)
    return pd.DataFrame(
        {
            "d_datekey": year * 10_000 + month * 100 + days.day.to_numpy(),
            "d_year": year,
            "d_yearmonthnum": year * 100 + month,
            "d_yearmonth": np.char.add(_MONTHS[month - 1], year.astype(str)),
            "d_weeknuminyear": days.day_of_year.to_numpy(np.int64) // 7 + 1,
        }
    )


def _businesses(prefix: str, key: str, rows: int, random: np.random.Generator) -> pd.DataFrame:
    places = [
        (f"{nation[:9]:<9}{digit}", nation, region)
        for region, nations in _NATIONS.items()
        for nation in nations
        for digit in range(10)
    ]
    names = [f"{prefix}_{name}" for name in ("city", "nation", "region")]
    return _drawn(pd.DataFrame(places, columns=names), f"{prefix}_{key}", rows, random)


def _parts(rows: int, random: np.random.Generator) -> pd.DataFrame:
    brands = [
        (f"MFGR#{maker}", f"MFGR#{maker}{category}", f"MFGR#{maker}{category}{brand}")
        for maker in range(1, 6)
        for category in range(1, 6)
        for brand in range(1, 41)
    ]
    return _drawn(
        pd.DataFrame(brands, columns=["p_mfgr", "p_category", "p_brand1"]), "p_partkey", rows, random
    )


def _drawn(options: pd.DataFrame, key: str, rows: int, random: np.random.Generator) -> pd.DataFrame:
    table = options.take(random.integers(len(options), size=rows)).reset_index(drop=True)
    table.insert(0, key, np.arange(1, rows + 1))
    return table


def _lines(orders: int, tables: dict[str, pd.DataFrame], random: np.random.Generator) -> pd.DataFrame:
    order = np.repeat(np.arange(orders), random.integers(1, 8, orders))
    days = tables["date"]["d_datekey"].to_numpy()
    customers = tables["customer"]["c_custkey"].to_numpy()
    part = random.integers(1, len(tables["part"]) + 1, len(order))
    quantity, discount = random.integers(1, 51, len(order)), random.integers(0, 11, len(order))
    price = 90_000 + part // 10 % 20_001 + 100 * (part % 1000)
    columns = {
        "lo_orderkey": order + 1,
        "lo_custkey": random.choice(customers[customers % 3 != 0], orders)[order],
        "lo_partkey": part,
        "lo_suppkey": random.integers(1, len(tables["supplier"]) + 1, len(order)),
        "lo_orderdate": random.choice(days[days <= 19980802], orders)[order],
        "lo_quantity": quantity,
        "lo_extendedprice": price * quantity,
        "lo_discount": discount,
        "lo_revenue": price * quantity * (100 - discount) // 100,
        "lo_supplycost": 6 * price // 10,
    }
    return pd.DataFrame(columns, copy=False)


@dataclass(frozen=True)
class Query:
    """A filter is one value, a list of values, or a tuple that gives an inclusive range."""

    filters: dict[str, Any]
    groups: tuple[str, ...]
    measure: str
    ranks_sums: bool = False

    @property
    def dimensions(self) -> list[str]:
        """Those that the query names, the filtered ones first."""
        initials = dict.fromkeys(column[0] for column in (*self.filters, *self.groups))
        return [name for initial in initials for name in _KEYS if name[0] == initial]

    @property
    def sql(self) -> str:
        joins = [" = ".join(_KEYS[name]) for name in self.dimensions]
        conditions = [_condition(column, wanted) for column, wanted in self.filters.items()]
        text = (
            f"SELECT {', '.join([*self.groups, f'SUM({self.measure}) AS total'])} "
            f"FROM lineorder, {', '.join(self.dimensions)} WHERE {' AND '.join(joins + conditions)}"
        )
        order = ("d_year", "total DESC") if self.ranks_sums else self.groups
        return (
            f"{text} GROUP BY {', '.join(self.groups)} ORDER BY {', '.join(order)}" if self.groups else text
        )

    def in_pandas(self, tables: dict[str, pd.DataFrame]) -> pd.DataFrame:
        """The query as a careful pandas user would write it: filter, drop unused columns, then merge."""
        left, *operation = self.measure.split()
        keys = [_KEYS[name][0] for name in self.dimensions]
        rows = self._filtered(tables["lineorder"], [*keys, left, *operation[1:]])
        dimensions = {
            name: self._filtered(
                tables[name], [_KEYS[name][1], *(one for one in self.groups if one[0] == name[0])]
            )
            for name in self.dimensions
        }
        for name in sorted(dimensions, key=lambda name: len(dimensions[name]) / len(tables[name])):
            rows = rows.merge(dimensions[name], left_on=_KEYS[name][0], right_on=_KEYS[name][1])
        total = rows[left]
        if operation:
            total = total * rows[operation[1]] if operation[0] == "*" else total - rows[operation[1]]
        if not self.groups:
            return pd.DataFrame({"total": [total.sum()]})
        result = rows.assign(total=total).groupby(list(self.groups), as_index=False)["total"].sum()
        if self.ranks_sums:
            result = result.sort_values(["d_year", "total"], ascending=[True, False], ignore_index=True)
        return result

    def _filtered(self, table: pd.DataFrame, columns: list[str]) -> pd.DataFrame:
        masks = [_mask(table[column], wanted) for column, wanted in self.filters.items() if column in table]
        return table.loc[np.logical_and.reduce(masks), columns] if masks else table[columns]


def _condition(column: str, wanted: Any) -> str:
    if isinstance(wanted, tuple):
        return f"{column} BETWEEN {wanted[0]!r} AND {wanted[1]!r}"
    return f"{column} IN {tuple(wanted)!r}" if isinstance(wanted, list) else f"{column} = {wanted!r}"


def _mask(values: pd.Series, wanted: Any) -> pd.Series:
    if isinstance(wanted, tuple):
        return values.between(*wanted)
    return values.isin(wanted) if isinstance(wanted, list) else values == wanted


def _discounts(dates: dict[str, int], discount: tuple[int, int], quantity: tuple[int, int]) -> Query:
    return Query(
        {**dates, "lo_discount": discount, "lo_quantity": quantity}, (), "lo_extendedprice * lo_discount"
    )


def _brands(**filters: Any) -> Query:
    return Query(filters, ("d_year", "p_brand1"), "lo_revenue")


def _trade(level: str, wanted: Any, groups: str, **dates: Any) -> Query:
    filters = {f"c_{level}": wanted, f"s_{level}": wanted, **(dates or {"d_year": (1992, 1997)})}
    return Query(filters, (f"c_{groups}", f"s_{groups}", "d_year"), "lo_revenue", ranks_sums=True)


def _profit(*groups: str, **filters: Any) -> Query:
    return Query({"c_region": "AMERICA", **filters}, ("d_year", *groups), "lo_revenue - lo_supplycost")


_CITIES = ["UNITED KI1", "UNITED KI5"]
_MAKERS = ["MFGR#1", "MFGR#2"]
QUERIES = {
    "1.1": _discounts({"d_year": 1993}, (1, 3), (1, 24)),
    "1.2": _discounts({"d_yearmonthnum": 199401}, (4, 6), (26, 35)),
    "1.3": _discounts({"d_weeknuminyear": 6, "d_year": 1994}, (5, 7), (26, 35)),
    "2.1": _brands(p_category="MFGR#12", s_region="AMERICA"),
    "2.2": _brands(p_brand1=("MFGR#2221", "MFGR#2228"), s_region="ASIA"),
    "2.3": _brands(p_brand1="MFGR#2239", s_region="EUROPE"),
    "3.1": _trade("region", "ASIA", "nation"),
    "3.2": _trade("nation", "UNITED STATES", "city"),
    "3.3": _trade("city", _CITIES, "city"),
    "3.4": _trade("city", _CITIES, "city", d_yearmonth="Dec1997"),
    "4.1": _profit("c_nation", s_region="AMERICA", p_mfgr=_MAKERS),
    "4.2": _profit("s_nation", "p_category", s_region="AMERICA", p_mfgr=_MAKERS, d_year=[1997, 1998]),
    "4.3": _profit("s_city", "p_brand1", s_nation="UNITED STATES", d_year=[1997, 1998], p_category="MFGR#14"),
}
