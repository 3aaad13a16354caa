"""`tpuapps makedb`"""

import argparse
import sys

from tpuapps import bio
from tpuapps.cli import sequences
from tpuapps.outputs import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sequences", help="a FASTA or FASTQ file, or - for standard input")
    parser.add_argument("-o", "--output", required=True, help="the file to write, such as db.tdb")


def run(arguments: argparse.Namespace) -> int:
    check_output(arguments.output, [arguments.sequences])
    database = bio.Database(sequences.database(arguments.sequences))
    database.save(arguments.output)
    print(f"Stored {len(database):,} sequences in {arguments.output}.", file=sys.stderr)
    return 0
