"""`tpuapps align`"""

import argparse
import os

from tpuapps import bio
from tpuapps.bio.scoring.scheme import MODES
from tpuapps.bio.sequences.inputs import is_path
from tpuapps.cli import sequences
from tpuapps.outputs import check_output, open_output

_COLUMNS = (
    *("query_id", "target_id", "score", "query_start", "query_end", "target_start", "target_end"),
    *("strand", "identity", "cigar"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every query is aligned with every target. Positions are 0-based and half-open."
    parser.add_argument(
        "query", help="a FASTA or FASTQ file, - for standard input, or the letters themselves"
    )
    parser.add_argument("target", help="the same")
    parser.add_argument("--mode", choices=MODES, default="local")
    parser.add_argument("--strand", choices=["forward", "reverse", "both"], default="forward")
    parser.add_argument("--pairwise", action="store_true", help="align query i with target i only")
    parser.add_argument(
        "--format", choices=["text", "table"], default="text", help="a table is tab-separated"
    )
    sequences.add_common_arguments(parser)


def _load(value: str, name: str) -> bio.Sequences | dict[str, str]:
    is_file = value == "-" or is_path(value) or os.path.exists(value)
    return sequences.read(value) if is_file else {name: value}


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, [arguments.query, arguments.target, arguments.matrix])
    found = bio.align(
        _load(arguments.query, "query"),
        _load(arguments.target, "target"),
        arguments.mode,
        arguments.strand,
        pairwise=arguments.pairwise,
        **sequences.common_options(arguments),
    )
    alignments = found if isinstance(found, list) else [found]
    with open_output(arguments.output) as stream:
        if arguments.format == "text":
            print(*alignments, sep="\n\n", file=stream)
            return 0
        print(*_COLUMNS, sep="\t", file=stream)
        for alignment in alignments:
            fields = {name: getattr(alignment, name) for name in _COLUMNS}
            fields["identity"] = f"{alignment.identity:.4f}"
            print(*fields.values(), sep="\t", file=stream)
    return 0
