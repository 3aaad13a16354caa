"""From gapless matches to candidate places: chain them, and align the better chains with gaps."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tpuapps.bio.constants import PAIR
from tpuapps.bio.mapping.bands import FREE, NARROWEST_GAPPED, Bands, Costs
from tpuapps.bio.mapping.chaining import CHAIN, LETTER, LONGEST_GAP, Matches, last_matches
from tpuapps.bio.mapping.groups import changes, end_to_end, flattened, leaders, owners, ranges, ranks
from tpuapps.bio.mapping.seeding import Batch, Places
from tpuapps.bio.sequences.alphabets import Spans

_ALIGNED_PER_SHORT_READ, _ALIGNED_PER_LONG_READ, _LETTERS_PER_FURTHER_CHAIN = 256, 32, 500
_MARGIN = 12
_CUT_EVERY = 256
_REACH = 512  # how far a long read's alignment may go beyond its outermost matches
_JUNK = 80  # a stretch that loses more than so many matching letters breaks its chain


def candidates(batch: Batch, matches: Places) -> Places:
    """A place for every chain. One that is not worth aligning is represented by its best match."""
    members, sizes, estimates = _chains(batch, matches)
    firsts = np.cumsum(sizes) - sizes
    best = np.maximum.reduceat(matches.score[members] << 32 | members, firsts) & 0xFFFFFFFF
    places = matches[best]
    # No gap can make up for what it costs.
    is_final = batch.costs.match * batch.queries.lengths[places.query] - places.score <= batch.costs.gap_open
    places = replace(
        places,
        votes=np.add.reduceat(matches.votes[members], firsts),
        estimate=np.where(sizes > 1, np.maximum(estimates, places.score), places.score),
        is_final=is_final,
    )
    extent = matches.query_start[members[firsts]], matches.query_end[members[firsts + sizes - 1]]
    is_chosen = _is_promising(batch, places, batch.on_the_read(places.query, *extent)) & ~is_final
    parts = [places[~is_chosen]]
    for is_long in (False, True):
        if len(chosen := np.flatnonzero(is_chosen & (batch.is_long[places.query] == is_long))):
            chained = matches[members[ranges(firsts[chosen], sizes[chosen])]]
            if is_long:
                parts.append(_through_matches(batch, chained, owners(sizes[chosen]), places.estimate[chosen]))
            else:
                parts.append(_in_one_band(batch, chained, sizes[chosen], places[chosen]))
    return _without_echoes(batch, Places.joined(parts), places, is_chosen)


def _chains(batch: Batch, matches: Places) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The matches chain by chain, how many each chain has, and its score."""
    diagonals, (match, _, gap_open, gap_extend) = matches.start - matches.query_start, batch.costs
    pair = matches.query * len(batch.targets) + matches.target
    order = np.lexsort((diagonals, pair))
    is_first = changes(pair[order])
    is_first[1:] |= np.diff(diagonals[order]) > LONGEST_GAP
    groups = np.cumsum(is_first) - 1
    sizes = np.bincount(groups)
    is_alone = sizes[groups] == 1
    alone, order, groups = order[is_alone], order[~is_alone], groups[~is_alone]
    if not len(order):
        return alone, np.ones_like(alone), matches.score[alone]

    order = order[np.lexsort((matches.start[order], groups))]
    some = matches[order]
    table = np.stack(
        [some.query_start, some.start, some.end - some.start, some.score * LETTER // match], axis=1
    )
    # A gap is charged half its length, since the letters between matches would earn more than is counted.
    costs = (min(cost // match, 1 << 20) for cost in (gap_open * LETTER, gap_extend * LETTER // 2))
    totals, links = CHAIN.run(Matches(table.astype(np.int32), sizes[sizes > 1], *costs), batch.strategy)
    previous = np.arange(len(order)) - links
    lasts = last_matches(totals, previous)
    by_chain = np.argsort(lasts, kind="stable")
    firsts = by_chain[changes(lasts[by_chain])]
    worth = totals[lasts[firsts]].astype(np.int64) - totals[previous[firsts]] * (links[firsts] > 0)
    return (
        np.r_[alone, order[by_chain]],
        np.r_[np.ones_like(alone), np.bincount(lasts)[lasts[firsts]]],
        np.r_[matches.score[alone], worth * match // LETTER],
    )


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Whether stretches of a read, given as starts and ends, share half of the shorter one."""
    shared = np.minimum(first[1], second[1]) - np.maximum(first[0], second[0])
    return 2 * shared >= np.minimum(first[1] - first[0], second[1] - second[0])


def _is_promising(batch: Batch, places: Places, extents: np.ndarray) -> np.ndarray:
    """The best chains of each read, and the best of those that place another part of it."""
    order = np.lexsort((-places.estimate, places.query % batch.count))
    reads, estimates, extents = places.query[order] % batch.count, places.estimate[order], extents[:, order]
    best = leaders(changes(reads))
    is_rival = overlaps(extents, extents[:, best])
    most = _ALIGNED_PER_LONG_READ + batch.queries.lengths[reads] // _LETTERS_PER_FURTHER_CHAIN
    most[~batch.is_long[reads]] = _ALIGNED_PER_SHORT_READ
    enough = np.minimum(estimates[best] // 3, _JUNK * batch.costs.match)  # it may fill a break in the best
    is_promising = np.zeros(len(order), bool)
    for is_kind in (is_rival & (estimates >= enough), ~is_rival):
        is_promising[order[is_kind]] = ranks(reads[is_kind]) < most[is_kind]
    return is_promising


def _band(
    lowest: np.ndarray, highest: np.ndarray, margins: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The first diagonal and the width of a band. Widths are few, so that bands can share lanes."""
    needed = np.maximum(highest - lowest + 2 * margins + 1, NARROWEST_GAPPED)
    widths = 1 << np.ceil(np.log2(needed)).astype(np.int64)
    return (lowest + highest - widths + 1) // 2, widths


def _in_one_band(batch: Batch, matches: Places, sizes: np.ndarray, chains: Places) -> Places:
    """Short reads, each aligned whole around its chain."""
    diagonals, firsts = matches.start - matches.query_start, np.cumsum(sizes) - sizes
    band = _band(np.minimum.reduceat(diagonals, firsts), np.maximum.reduceat(diagonals, firsts), _MARGIN)
    free = np.full(len(sizes), FREE)
    paths = batch.aligned(Bands(batch.queries[chains.query], batch.targets[chains.target], *band, free, free))
    return replace(Places.of(paths, chains.query, chains.target, chains.votes), estimate=chains.estimate)


def _without_echoes(batch: Batch, places: Places, before: Places, is_chosen: np.ndarray) -> Places:
    """In a tandem repeat, the bands of several chains find one alignment. The others get their matches back.

    A match that is not a part of that alignment is another place, whose score with gaps is unknown.
    """
    first = int((~is_chosen).sum())
    short = np.flatnonzero(is_chosen & ~batch.is_long[before.query])
    rows = np.r_[np.flatnonzero(places.is_final[:first]), first + np.arange(len(short))]
    echoes = rows[is_echo(places[rows])]
    if not len(echoes := echoes[echoes >= first]):
        return places
    matches, found = before[short[echoes - first]], places[echoes]
    diagonals = matches.start - matches.query_start
    is_part = (diagonals == found.start - found.query_start) | (diagonals == found.end - found.query_end)
    return Places.joined(
        [places[np.delete(np.arange(len(places)), echoes)], replace(matches, is_final=is_part)]
    )


def is_echo(places: Places) -> np.ndarray:
    """Whether a better alignment of the same query starts or ends on the same diagonal."""
    found = np.zeros(len(places), bool)
    rows = np.flatnonzero(np.bincount(places.query)[places.query] > 1)
    places = places[rows]
    for diagonals in (places.start - places.query_start, places.end - places.query_end):
        labels = diagonals, places.target, places.query
        order = np.lexsort((-places.estimate, places.votes == 0, ~places.is_final, -places.score, *labels))
        found[rows[order]] |= ~changes(*(label[order] for label in labels))
    return found


def _has_junk(runs: Spans, costs: Costs) -> np.ndarray:
    """Whether each alignment's score falls far at some point. One long gap does not count as a fall."""
    (sizes, steps), rows = np.divmod(flattened(runs).astype(np.int64), 4), owners(runs.lengths)
    gaps = costs.gap_open + costs.gap_extend * np.minimum(sizes - 1, _MARGIN)
    scores = np.select([steps == 0, steps == PAIR], [sizes * costs.match, sizes * costs.mismatch], -gaps)
    totals = np.cumsum(scores + changes(rows) * (1 << 34))
    return np.bincount(rows, np.maximum.accumulate(totals) - totals > _JUNK * costs.match, len(runs)) > 0


def _anchors(matches: Places, chains: np.ndarray) -> np.ndarray:
    """For each match, the position in the query that has most equal letters on both sides.

    The best alignment may leave a match where it has mismatches, but hardly within a long run of equal
    letters. Anchors keep their order, since each stays nearer to its match's middle than to any other's.
    """
    starts, ends = matches.query_start, matches.query_end
    middles = (starts + ends) // 2
    steps = np.minimum(np.diff(middles), np.diff(middles + matches.start - starts))
    room = np.where(changes(chains), _REACH, np.r_[0, steps // 2 - 1])
    earliest, latest = (
        np.maximum(middles - room, starts + 1),
        np.minimum(middles + np.roll(room, -1), ends - 1),
    )
    (sizes, kinds), rows = np.divmod(flattened(matches.runs), 4), owners(matches.runs.lengths)
    run_ends = np.cumsum(sizes) + (ends - np.cumsum(ends - starts))[rows]
    positions = np.clip(run_ends - sizes // 2, earliest[rows], latest[rows])
    depths = np.minimum(positions - run_ends + sizes, run_ends - positions) * (kinds == 0)
    return positions[np.lexsort((-depths, rows))[changes(rows)]]


def _through_matches(batch: Batch, matches: Places, chains: np.ndarray, estimates: np.ndarray) -> Places:
    """Long reads, cut at the anchors of some matches into stretches that are aligned apart.

    A chain that leads through unrelated letters, as over an inversion, is broken there and aligned again.
    """
    floors = np.maximum(matches.query_start - _REACH, 0)
    ceilings = np.minimum(matches.query_end + _REACH, batch.queries.lengths[matches.query])
    anchors, diagonals = _anchors(matches, chains), matches.start - matches.query_start
    spaces = matches.query_start - np.roll(matches.query_end, 1)
    is_first = changes(chains)
    while True:
        firsts = np.flatnonzero(is_first)
        cuts = np.flatnonzero(is_first | changes(anchors // _CUT_EVERY))
        stops = np.r_[cuts[1:], len(matches)]
        is_tail = np.r_[is_first, True][stops]
        ends = stops - is_tail
        lowest = np.minimum(np.minimum.reduceat(diagonals, cuts), diagonals[ends])
        highest = np.maximum(np.maximum.reduceat(diagonals, cuts), diagonals[ends])
        # A stretch runs from one cut to the next. Before a chain's first cut goes one with a free start.
        heads = np.searchsorted(cuts, firsts)
        lefts, rights = np.insert(cuts, heads, firsts), np.insert(ends, heads, firsts)
        lowest, highest = (np.insert(bound, heads, diagonals[firsts]) for bound in (lowest, highest))
        is_head, is_tail = np.insert(np.zeros(len(cuts), bool), heads, True), np.insert(is_tail, heads, False)
        starts = np.where(is_head, floors[lefts], anchors[lefts])
        stops = np.where(is_tail, ceilings[rights], anchors[rights])
        lows, widths = _band(lowest, highest, _MARGIN + (stops - starts) // 16)
        paths = batch.aligned(
            Bands(
                batch.queries[matches.query[lefts]].narrowed(starts, stops),
                batch.targets[matches.target[lefts]],
                lows + starts,
                widths,
                np.where(is_head, FREE, diagonals[lefts] - lows),
                np.where(is_tail, FREE, diagonals[rights] - lows),
            )
        )
        junk = np.flatnonzero(_has_junk(paths.runs, batch.costs) & ~is_head & ~is_tail)
        if not len(junk):
            break
        for left, right in zip(lefts[junk] + 1, rights[junk] + 1, strict=True):
            is_first[after := left + int(spaces[left:right].argmax())] = True
            floors[after] = min(matches.query_end[after - 1], matches.query_start[after])
            ceilings[after - 1] = max(matches.query_end[after - 1], matches.query_start[after])

    heads, tails = np.flatnonzero(is_head), np.flatnonzero(is_tail)
    is_empty = paths.runs.lengths[tails] == 0
    shares = np.add.reduceat(matches.score, firsts) / np.bincount(chains, matches.score)[chains[firsts]]
    return Places(
        np.add.reduceat(paths.score, heads),
        (starts + paths.query_start)[heads],
        (starts + paths.query_end)[tails],
        paths.start[heads],
        paths.end[tails - is_empty],
        end_to_end(flattened(paths.runs), np.add.reduceat(paths.runs.lengths, heads)),
        matches.query[firsts],
        matches.target[firsts],
        np.add.reduceat(matches.votes, firsts),
        np.rint(estimates[chains[firsts]] * shares).astype(np.int64),
        np.ones(len(firsts), bool),
    )
