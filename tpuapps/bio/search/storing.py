"""What a stored database holds besides its sequences."""

from __future__ import annotations

from dataclasses import replace

from tpuapps.bio.mapping.index import MAX_LETTERS, index_arrays
from tpuapps.bio.search.index import slabs
from tpuapps.bio.search.targets import Reading, Targets
from tpuapps.bio.sequences.alphabets import Encoded


def with_indexes(part: Encoded, alphabet: str, is_whole: bool) -> Encoded:
    """With the masks and indexes that `search` and `map_reads` use by default, and no others."""
    part = replace(part, arrays={})
    slabs(Targets.of(part, Reading.of_targets(alphabet, mask=True)))
    if is_whole and alphabet == "dna" and part.spans.total <= MAX_LETTERS:
        part.arrays.update(index_arrays(part))
    return part
