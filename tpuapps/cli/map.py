"""`tpuapps map`"""

import argparse
import sys

from tpuapps import bio
from tpuapps.cli import sequences
from tpuapps.outputs import check_output, format_suffix, open_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The output is SAM, with one line for each read, in their order."
    parser.add_argument("reads", help="a FASTQ or FASTA file, or - for standard input")
    parser.add_argument("reference", help="a FASTA file of one or more contigs")
    parser.add_argument("--min-score", type=float, default=30, metavar="N", help="to be mapped (default: 30)")
    sequences.add_common_arguments(parser, proteins=False)


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, [arguments.reads, arguments.reference])
    if arguments.output and format_suffix(arguments.output) in (".bam", ".cram", ".paf"):
        print(
            f"tpuapps map: {arguments.output} will hold SAM text, despite its name. "
            "For BAM, leave out -o and pipe to `samtools sort -o FILE`.",
            file=sys.stderr,
        )
    reads, reference = sequences.read(arguments.reads), sequences.read(arguments.reference)
    # minimap2 and BWA take their files in the other order, and aligning a genome to reads takes hours.
    if reads.lengths.max() > 20 * reference.lengths.max() and len(reads) < len(reference):
        raise ValueError(
            f"{arguments.reads} has few, long sequences and {arguments.reference} many short ones. "
            "Give the reads first, then the reference."
        )
    mappings = bio.map_reads(reads, reference, arguments.min_score, **sequences.common_options(arguments))
    with open_output(arguments.output) as stream:
        bio.write_sam(mappings, reads, reference, stream)
    print(f"Mapped {mappings['mapped'].sum():,} of {len(mappings):,} reads.", file=sys.stderr)
    return 0
