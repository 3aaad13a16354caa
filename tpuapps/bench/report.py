"""One report in three forms: Markdown, JSON, and an HTML page that needs no other file."""

import abc
import collections
import dataclasses
import html
import io
import json
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tpuapps as ta
from tpuapps.bench.harness import Row, format_roofline, format_seconds, format_share
from tpuapps.bench.queries import FILES, PERSISTED, PLANS, Measured
from tpuapps.bench.reproduction import Estimate, Options, Result
from tpuapps.bench.suites import PAPERS
from tpuapps.core.optional import require
from tpuapps.outputs import open_output
from tpuapps.runtime import format_bytes

FORMAT_VERSION = 1
_METHOD = (
    "Times run from host data to host result. Cold is the first call in this process, which compiles "
    "whatever is not cached on disk, and warm is the median of later calls. Where a row did only a share of "
    "the work, its warm time is scaled up and its cold time is not. The ratio is a row's warm time over that "
    "of tpuapps. The host's share is the time outside compiled tensor programs. The roofline is the least "
    "time that the device's arithmetic or memory allows, over the warm time."
)
_QUERY_METHOD = (
    "Both programs end with a DataFrame, though DuckDB's holds its decimals as doubles. "
    "Warm is the median of the calls after the first, which compiles whatever is not cached. The ratio is "
    "DuckDB's warm time over ours. Host is our time outside compiled programs, apart from text, which is the "
    "time in functions of nearly unique text. Under an accelerator's plan the programs still run on this "
    "machine's device, so no ratio is given. The first and the last answer were compared with DuckDB's: "
    "exact types digit for digit, doubles within 1e-12, and tied rows in any order."
)
_MODE_TITLES = {
    PERSISTED: "Persisted tables, against DuckDB's own tables",
    FILES: "Parquet files, against DuckDB on the same files",
}
_ONLY_A_CHECK = "At this size the run checks answers; its times are mostly overhead."
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: 2rem auto; max-width: 80rem; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-top: 1px solid #ccd; padding-top: 1rem } p { margin: .3rem 0 }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: left; border-bottom: 1px solid #e3e6ec }
th { background: #f1f3f7 }
div { overflow-x: auto } svg { max-width: 100%; height: auto; margin: 1rem 0 }
"""


@dataclasses.dataclass(frozen=True)
class Section:
    """`table` starts with its header. `ratios` are drawn as a chart."""

    title: str
    paragraphs: Sequence[str]
    table: Sequence[Sequence[str]]
    ratios: Mapping[str, float] = dataclasses.field(default_factory=dict)


class Report(abc.ABC):
    """Paragraphs and then sections, with the records that they were made from."""

    @abc.abstractmethod
    def _preamble(self) -> list[str]: ...

    @abc.abstractmethod
    def _sections(self) -> list[Section]: ...

    @abc.abstractmethod
    def _records(self) -> dict[str, Any]: ...

    def write(self, folder: Path) -> None:
        """Each file is replaced whole, so a run that is killed leaves none half written."""
        for suffix, text in (("md", self.markdown), ("json", self.json), ("html", self.html)):
            with open_output(folder / f"report.{suffix}") as stream:
                stream.write(text())

    def json(self) -> str:
        header = {"version": FORMAT_VERSION, "tpuapps": ta.__version__}
        return json.dumps(header | self._records(), indent=2, default=str)

    def markdown(self) -> str:
        blocks = ["# tpuapps benchmarks", *self._preamble()]
        for section in self._sections():
            header, *rows = section.table
            lines = [header, ["---"] * len(header), *rows]
            table = "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in line)} |" for line in lines)
            blocks += [f"## {section.title}", *section.paragraphs, table]
        return "\n\n".join(blocks) + "\n"

    def html(self) -> str:
        parts = ["<h1>tpuapps benchmarks</h1>", _tags("p", self._preamble())]
        for section in self._sections():
            header, *rows = section.table
            body = "".join(f"<tr>{_tags('td', row)}</tr>" for row in rows)
            parts += [_tags("h2", [section.title]), _tags("p", section.paragraphs), _chart(section.ratios)]
            parts.append(f"<div><table><tr>{_tags('th', header)}</tr>{body}</table></div>")
        head = f'<meta charset="utf-8"><title>tpuapps benchmarks</title><style>{_STYLE}</style>'
        return (
            f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{"".join(parts)}\n</body></html>\n'
        )


@dataclasses.dataclass
class HeadlineReport(Report):
    """`running` names what was started last, and is empty once the run has ended."""

    hardware: Mapping[str, Any]
    versions: Mapping[str, str]
    size: str
    rows: list[Row] = dataclasses.field(default_factory=list)
    running: str = "nothing yet"
    seconds: float = 0.0

    def failures(self) -> list[Row]:
        """A peer that is absent or too slow is no failure, but a job of ours without an answer is."""
        return [
            row
            for row in self.rows
            if row.status in ("wrong", "failed") or (row.status, row.contender) == ("timed out", "tpuapps")
        ]

    def _records(self) -> dict[str, Any]:
        return {"suite": "headline", **dataclasses.asdict(self)}

    def _preamble(self) -> list[str]:
        counts = collections.Counter(row.status for row in self.rows)
        outcome = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"
        state = f"UNFINISHED. Last started: {self.running}." if self.running else "The run finished."
        return [
            f"{state} Rows after {self.seconds:.0f} s: {outcome}.",
            _machine(self.hardware, self.size),
            _versions(self.versions),
            _METHOD,
            *([_ONLY_A_CHECK] if self.size == "small" else []),
        ]

    def _sections(self) -> list[Section]:
        header = ["by", "cold", "warm", "ratio", "strategy and device", "host", "roofline", "answer", "note"]
        tables: dict[str, list[list[str]]] = {}
        for row in self.rows:
            times = map(format_seconds, (row.first_call, row.seconds))
            ratio = "" if row.ratio is None else _format_ratio(row.ratio)
            shares = format_share(row.host_share), format_roofline(row)
            answer = row.check if row.status == "ok" else row.status
            cells = [row.contender, *times, ratio, row.strategy, *shares, answer, row.note]
            tables.setdefault(row.case, [header]).append(cells)
        return [*self._summary(), *(Section(name, [], table) for name, table in tables.items())]

    def _summary(self) -> list[Section]:
        """Each job beside the fastest of its peers, which is known only when all have run."""
        fastest: dict[str, tuple[float, str]] = {}
        for row in self.rows:
            if row.ratio and not row.contender.startswith("tpuapps"):
                one = row.ratio, row.contender
                fastest[row.case] = min(one, fastest.get(row.case, one))
        if self.running or not fastest:
            return []
        cells = [[job, peer, _format_ratio(ratio)] for job, (ratio, peer) in fastest.items()]
        ratios = {f"{job} ({peer})": ratio for job, (ratio, peer) in fastest.items()}
        return [Section("Summary", [], [["job", "fastest peer", "speed-up"], *cells], ratios)]


@dataclasses.dataclass(frozen=True)
class PapersReport(Report):
    hardware: Mapping[str, Any]
    options: Options
    results: Sequence[Result]

    def _records(self) -> dict[str, Any]:
        papers = {result.suite: dataclasses.asdict(PAPERS[result.suite]) for result in self.results}
        return {"papers": papers, **dataclasses.asdict(self)}

    def _preamble(self) -> list[str]:
        paragraphs = [
            _machine(self.hardware, self.options.size),
            "Times are warm medians, from host data to host result. The speed-up is the baseline's time over "
            "ours, with the baseline on this machine's CPU. Every answer was compared with the baseline's.",
        ]
        if self.options.size == "small":
            paragraphs.append(_ONLY_A_CHECK)
        if self.options.target:
            paragraphs.append(
                f"The {self.options.target} column is the TPU compiler's estimate, not a measurement. "
                "The roofline is the time to move the input and the result, or to do the products in bf16."
            )
        return paragraphs

    def _sections(self) -> list[Section]:
        sections = []
        for suite in dict.fromkeys(result.suite for result in self.results):
            paper, results = PAPERS[suite], [result for result in self.results if result.suite == suite]
            ratios = _ratios(results).values()
            here = (
                f"{statistics.geometric_mean(ratios):.3g}× the baselines (geometric mean)"
                if ratios
                else "nothing"
            )
            caveat = (
                "This is a CPU run, so it does not reproduce an accelerator's figure."
                if self.hardware["device"].startswith("cpu")
                else "Hardware and baselines differ from the paper's, so the figures do not compare directly."
            )
            paragraphs = [
                f"The paper's claim: {paper.claim}. Its hardware: {paper.hardware}.",
                f"Measured here, on {self.hardware['device']}: {here}. {caveat} {paper.differences}".strip(),
            ]
            if self.options.data is not None:
                paragraphs.append(_provenance(results))
            sections.append(Section(paper.title, paragraphs, self._table(results), _ratios(results)))
        return sections

    def _table(self, results: Sequence[Result]) -> list[list[str]]:
        metric = " / ".join(PAPERS[results[0].suite].metrics)
        header = ["application", "baseline", "its time", "our time", "first call", "speed-up"]
        header += [f"exact: {metric}", f"int8: {metric}", "strategy and device", "energy", "energy × delay"]
        header += [f"{self.options.target} (estimated)"] if self.options.target else []
        rows = [_cells(result) for result in results]
        return [header, *(row + [""] * (len(header) - len(row)) for row in rows)]


@dataclasses.dataclass(frozen=True)
class QueriesReport(Report):
    hardware: Mapping[str, Any]
    versions: Mapping[str, str]
    title: str
    memory_limit: int | None
    results: Sequence[Measured]

    def _records(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _preamble(self) -> list[str]:
        counts = collections.Counter(result.ours.status for result in self.results)
        limit = self.memory_limit
        return [
            f"{self.title}: {', '.join(f'{count} {status}' for status, count in counts.items())}."
            + (f" The memory limit is {format_bytes(limit)}, and DuckDB has none." if limit else ""),
            _machine(self.hardware),
            _versions(self.versions),
            _QUERY_METHOD,
        ]

    def _sections(self) -> list[Section]:
        sections = []
        for mode in dict.fromkeys(result.mode for result in self.results):
            results = [result for result in self.results if result.mode == mode]
            right = [result for result in results if result.ours.status == "ok"]
            ratios = {} if mode in PLANS else {f"Q{one.ours.case}": _duckdb(one).ratio or 1 for one in right}
            header = ["query", "DuckDB", "first call", "warm", "ratio", "host", "text", "fetches"]
            table = [[*header, "to device", "answer"], *map(_query_cells, results)]
            title = _MODE_TITLES.get(mode, f"Persisted tables, planned for {mode}")
            sections.append(Section(title, _query_summary(right, ratios) if right else [], table, ratios))
        return sections


def _format_ratio(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 10 else 2}f}×"


def _duckdb(result: Measured) -> Row:
    assert result.duckdb is not None
    return result.duckdb


def _query_cells(result: Measured) -> list[str]:
    ours = result.ours
    if result.duckdb is None:
        return [ours.case, *[""] * 8, f"{ours.status}: {ours.note}"]
    times = map(format_seconds, (result.duckdb.seconds, ours.first_call, ours.seconds))
    ratio = f"{result.duckdb.ratio:.2f}×" if ours.status == "ok" and result.mode not in PLANS else ""
    host = map(format_seconds, (result.host_seconds, result.text_seconds or None))
    traffic = str(result.fetches), format_bytes(result.bytes_to_device)
    return [ours.case, *times, ratio, *host, *traffic, ours.check or ours.note]


def _query_summary(results: Sequence[Measured], ratios: Mapping[str, float]) -> list[str]:
    """The figures of the queries whose answers are right."""
    theirs = sum(_duckdb(one).seconds or 0 for one in results)
    host, text = sum(one.host_seconds for one in results), sum(one.text_seconds for one in results)
    first_call = statistics.median(one.ours.first_call or 0 for one in results)
    uploads = [
        f"{format_bytes(max(sizes))} {label}"
        for label, has_text in (("without a function of such text", False), ("with one", True))
        if (sizes := [one.bytes_to_device for one in results if bool(one.text_seconds) == has_text])
    ]
    paragraphs = [
        f"Work on the host takes {format_seconds(host)} in all, which is {host / theirs:.1%} of DuckDB's "
        f"{format_seconds(theirs)}. Functions of nearly unique text take {format_seconds(text)} more.",
        f"The median first call takes {format_seconds(first_call)}. A warm query makes at most "
        f"{max(one.fetches for one in results)} fetches, and sends at most {' and '.join(uploads)}.",
    ]
    if not ratios:
        return paragraphs
    ours, worst = sum(one.ours.seconds or 0 for one in results), min(ratios, key=ratios.__getitem__)
    speed = (
        f"{statistics.geometric_mean(ratios.values()):.2f}× DuckDB, as the geometric mean of {len(ratios)} "
        f"right answers, which take {format_seconds(ours)} in all. "
        f"The lowest is {worst}, at {ratios[worst]:.2f}×."
    )
    return [speed, *paragraphs]


def _versions(versions: Mapping[str, str]) -> str:
    return f"Versions: {', '.join(f'{name} {version}' for name, version in versions.items())}."


def _machine(hardware: Mapping[str, Any], size: str = "") -> str:
    machine = ", ".join(f"{name}: {value}" for name, value in hardware.items())
    return f"Measured with tpuapps {ta.__version__}{size and f' at size {size!r}'}. {machine}."


def _provenance(results: Sequence[Result]) -> str:
    files = {name: found for result in results for name, found in result.files.items()}
    used, absent = (", ".join(name for name in files if files[name] == found) for found in (True, False))
    missing = f" Not found in the data folder: {absent}." if absent else ""
    return f"The authors' files used: {used or 'none'}.{missing} All other input is generated."


def _cells(result: Result) -> list[str]:
    ours, baseline = result.ours, result.baseline
    if ours is None or baseline is None:
        return [result.application, f"{result.status}: {result.note}"]
    times = map(format_seconds, (baseline.seconds, ours.seconds, ours.first_call))
    errors = (
        " / ".join(f"{value:.2g}" for value in e.values()) or "n/a" for e in (result.error, result.int8_error)
    )
    cells = [result.application, baseline.contender, *times, f"{baseline.ratio:.3g}×", *errors, ours.note]
    return cells + _energy(ours, baseline) + ([_estimate(result.estimate)] if result.estimate else [])


def _energy(ours: Row, baseline: Row) -> list[str]:
    if ours.joules is None or ours.seconds is None:
        return ["not measured"] * 2
    theirs = "" if baseline.joules is None else f"; baseline {baseline.joules:.3g} J"
    return [f"{ours.joules:.3g} J{theirs} ({ours.energy_source})", f"{ours.joules * ours.seconds:.3g} J·s"]


def _estimate(estimate: Estimate) -> str:
    cycles = "" if estimate.cycles is None else f"{estimate.cycles:,} cycles"
    share = "" if estimate.roofline is None else f"{estimate.roofline:.1%} of the roofline"
    return "; ".join(filter(None, [cycles, share, estimate.note]))


def _ratios(results: Sequence[Result]) -> dict[str, float]:
    return {r.application: r.baseline.ratio for r in results if r.baseline and r.baseline.ratio}


def _tags(name: str, texts: Sequence[str]) -> str:
    return "".join(f"<{name}>{html.escape(text)}</{name}>" for text in texts)


def _chart(ratios: Mapping[str, float]) -> str:
    """Speed-ups as bars from 1×, on a logarithmic axis."""
    if not ratios:
        return ""
    figure = require("matplotlib.figure", "The HTML report").Figure(figsize=(9, 0.9 + 0.26 * len(ratios)))
    axes = figure.subplots()
    values = list(ratios.values())
    colours = ["#2a78b5" if value >= 1 else "#d9822b" for value in values]
    axes.barh(list(ratios), [value - 1 for value in values], left=1, color=colours)
    for row, value in enumerate(values):
        axes.annotate(
            _format_ratio(value), (max(value, 1), row), xytext=(4, 0), textcoords="offset points", va="center"
        )
    axes.set(xscale="log", xlim=(min(*values, 1) / 2, max(*values, 1) * 3), ylim=(len(values) - 0.4, -0.6))
    axes.set_xlabel("speed-up over the baseline (below 1×, the baseline wins)")
    axes.axvline(1, color="#1c2430", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    drawing = io.StringIO()
    figure.savefig(
        drawing,
        format="svg",
        bbox_inches="tight",
        metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]),
    )
    return drawing.getvalue()[drawing.getvalue().index("<svg") :]
