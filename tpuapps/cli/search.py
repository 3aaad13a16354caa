"""`tpuapps search`"""

import argparse
from collections.abc import Callable
from typing import Any

from tpuapps import bio
from tpuapps.cli import sequences
from tpuapps.outputs import check_output, open_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output is BLAST's -outfmt 6: tab-separated, with no header."
    parser.add_argument("queries", help="a FASTA or FASTQ file, or - for standard input")
    parser.add_argument("database", help="a FASTA or FASTQ file, or one that makedb wrote")
    parser.add_argument(
        "-e", "--evalue", type=float, default=1e-3, help="the largest to report (default: 1e-3)"
    )
    parser.add_argument(
        "--max-hits", type=int, default=500, metavar="N", help="targets for each query (default: 500)"
    )
    parser.add_argument("--max-hsps", type=int, metavar="N", help="alignments for each target (default: all)")
    flag = argparse.BooleanOptionalAction
    parser.add_argument("--mask", action=flag, default=True, help="mask low complexity (default: on)")
    parser.add_argument(
        "--composition", action=flag, default=True, help="adjust scores to each pair's letters (default: on)"
    )
    parser.add_argument(
        "--genetic-code", type=int, default=1, metavar="N", help="NCBI's number, for translating (default: 1)"
    )
    parser.add_argument("--exhaustive", action="store_true", help="align every pair, with no prefilter")
    parser.add_argument(
        "--columns", "--outfmt", metavar="NAMES", help='such as "std qlen slen qcovhsp stitle"'
    )
    parser.add_argument("--header", action="store_true", help="start with a line of column names")
    sequences.add_common_arguments(parser, translates=True)


def _evalue(value: float) -> str:
    if value < 1e-180:
        return "0.0"
    if value < 0.0009:
        return f"{value:.2e}"
    return f"{value:.{3 if value < 0.1 else 2 if value < 1 else 1 if value < 10 else 0}f}"


def _bit_score(value: float) -> str:
    return str(int(value)) if value > 99.9 else f"{value:.1f}"


# Numbers are written as BLAST writes them. A tab in a title would start another column.
_FORMATS: dict[str, Callable[[Any], str]] = {
    "evalue": _evalue,
    "bitscore": _bit_score,
    "pident": "{:.3f}".format,
    "ppos": "{:.2f}".format,
    "scovhsp": "{:.1f}".format,
    "stitle": lambda title: title.replace("\t", " "),
}


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, [arguments.queries, arguments.database, arguments.matrix])
    hits = bio.search(
        sequences.read(arguments.queries),
        sequences.database(arguments.database),
        arguments.evalue,
        arguments.max_hits,
        arguments.exhaustive,
        arguments.columns,
        mask=arguments.mask,
        composition=arguments.composition,
        max_hsps=arguments.max_hsps,
        genetic_code=arguments.genetic_code,
        **sequences.common_options(arguments),
    )
    columns = [map(_FORMATS.get(name, str), hits[name].tolist()) for name in hits.columns]
    with open_output(arguments.output) as stream:
        if arguments.header:
            print(*hits.columns, sep="\t", file=stream)
        stream.writelines("\t".join(row) + "\n" for row in zip(*columns, strict=True))
    return 0
