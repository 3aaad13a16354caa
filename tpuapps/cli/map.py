"""`tpuapps map`"""

import argparse
import os
import sys

from tpuapps import bio
from tpuapps.bio.mapping.mates import are_mates
from tpuapps.bio.mapping.sam import check_reference_names
from tpuapps.cli import sequences
from tpuapps.outputs import check_output, format_suffix, open_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output is SAM, in the order of the reads."
    parser.add_argument("reads", help="a FASTQ or FASTA file of short or long reads, or - for standard input")
    parser.add_argument("reference", help="a FASTA file of one or more contigs, or a file from makedb")
    parser.add_argument("others", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument(
        "--min-score",
        type=float,
        metavar="N",
        help="to be mapped (default: 30, or more if chance reaches that)",
    )
    pairs = parser.add_argument_group("paired reads")
    pairs.add_argument("--mates", metavar="FILE", help="the second read of each pair, in the same order")
    pairs.add_argument(
        "--interleaved",
        action=argparse.BooleanOptionalAction,
        help="whether mates follow each other in one file (default: if they share a name)",
    )
    pairs.add_argument(
        "--insert-size",
        type=int,
        nargs=2,
        metavar=("MIN", "MAX"),
        help="the fragments of proper pairs (default: learned from the reads)",
    )
    sequences.add_common_arguments(parser, proteins=False)


def _check_roles(arguments: argparse.Namespace, reads: bio.Sequences, reference: bio.Sequences) -> None:
    """The mistakes that `map_reads` knows by the reference's qualities, for files that have none."""
    if reads.lengths.max() > 20 * reference.lengths.max() and len(reads) < len(reference):
        raise ValueError(
            f"{arguments.reads} has few, long sequences and {arguments.reference} many short ones. "
            "Give the reads first, then the reference."
        )
    is_short = len(reads) == len(reference) > 1 and reference.lengths.max() <= 1000
    if is_short and arguments.reads != arguments.reference and all(map(are_mates, reads.ids, reference.ids)):
        raise ValueError(
            f"{arguments.reference} holds the mates of {arguments.reads}, and not a reference. "
            f"Run: tpuapps map {arguments.reads} REFERENCE --mates {arguments.reference}"
        )


def _check_files(arguments: argparse.Namespace) -> None:
    if arguments.others:  # as BWA and minimap2 take a pair of files
        raise ValueError(
            f"{arguments.others[0]} is one file too many. For pairs, run: "
            "tpuapps map READS REFERENCE --mates MATES"
        )
    if arguments.mates and os.path.realpath(arguments.mates) == os.path.realpath(arguments.reads):
        raise ValueError(
            f"{arguments.mates} is given as both the reads and their mates. Pass the run's second file, or "
            "leave out --mates if one file holds both."
        )


def run(arguments: argparse.Namespace) -> int:
    _check_files(arguments)
    check_output(arguments.output, [arguments.reads, arguments.reference, arguments.mates])
    if arguments.output and format_suffix(arguments.output) in (".bam", ".cram", ".paf"):
        print(
            f"tpuapps map: {arguments.output} will hold SAM text, despite its name. "
            "For BAM, leave out -o and pipe to `samtools sort -o FILE`.",
            file=sys.stderr,
        )
    reads, reference = sequences.read(arguments.reads), bio.Database(sequences.database(arguments.reference))
    mates = sequences.read(arguments.mates) if arguments.mates else None
    _check_roles(arguments, reads, reference.sequences)
    check_reference_names(reference.sequences.ids)
    options = {"mates": mates, "interleaved": arguments.interleaved, "insert_size": arguments.insert_size}
    table = bio.map_reads(
        reads, reference, arguments.min_score, **options, **sequences.common_options(arguments)
    )
    with open_output(arguments.output) as stream:
        bio.write_sam(table, reads, reference, stream, mates=mates)
    proper = f", {table['proper'].sum():,} in proper pairs" if "proper" in table else ""
    print(f"Mapped {table['mapped'].sum():,} of {len(table):,} reads{proper}.", file=sys.stderr)
    return 0
