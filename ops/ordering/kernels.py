"""The Triton kernels. Each reads its row once: a program takes `span` elements, a tile at a time.

Positions are 64-bit throughout. The loops are `while` loops because older interpreters cannot run a `range`
whose bounds are arguments.
"""

# mypy: disable-error-code="no-untyped-def"
import triton
import triton.language as tl

TIE_ROUNDS = tl.constexpr(8)  # each costs two reductions, and common keys tend to be met first


@triton.jit
def load_keys(pointers, inside, WIDTH: tl.constexpr, INFINITY: tl.constexpr, FLIP: tl.constexpr):
    """The raw bits and their keys, as `keys.Order` defines them, widened to at least 32 bits."""
    bits = tl.load(pointers, mask=inside, other=0)
    keys = bits.to(tl.int64 if WIDTH == 64 else tl.int32)
    if INFINITY != 0:
        highest = tl.full((), (1 << (WIDTH - 1)) - 1, keys.dtype)
        magnitude = keys & highest
        keys = tl.where(magnitude > INFINITY, highest, tl.where(keys < 0, -magnitude, magnitude))
    if FLIP != 0:
        keys = keys ^ tl.full((), FLIP, keys.dtype)
    return bits, keys


@triton.jit
def bisect(table, length, keys, LEVELS: tl.constexpr, RIGHT: tl.constexpr):
    """Count the entries of a sorted table, of under 2**LEVELS, below each key (or equal, if RIGHT)."""
    found = tl.zeros(keys.shape, tl.int32)
    for level in tl.static_range(LEVELS):
        trial = found | (1 << (LEVELS - 1 - level))
        exists = trial <= length
        entry = tl.load(table - 1 + trial, mask=exists, other=0).to(keys.dtype)
        passed = entry <= keys if RIGHT else entry < keys
        found = tl.where(exists & passed, trial, found)
    return found


@triton.jit
def lower_firsts(first, bins, wanted, start, TILE: tl.constexpr):
    """Lower `first[bin]` to the position of the bin's first element in the tile that begins at `start`."""
    lanes = tl.arange(0, TILE)
    # Looking spares the atomics once a bin has been met. A stale look only costs time.
    wanted &= start + lanes < tl.load(first + bins, mask=wanted, other=0, cache_modifier=".cg")
    # All programs begin at once, with nothing met. So one element at a time speaks for all that tie with it.
    leader = tl.min(tl.where(wanted, lanes, TILE))
    rounds = tl.zeros((), tl.int32)
    while (leader < TILE) & (rounds < TIE_ROUNDS):
        tied = tl.max(tl.where(lanes == leader, bins, 0))
        tl.atomic_min(first + tied, start + leader, sem="relaxed")
        wanted &= bins != tied
        leader = tl.min(tl.where(wanted, lanes, TILE))
        rounds += 1
    tl.atomic_min(first + bins, start + lanes, mask=wanted, sem="relaxed")


@triton.jit(do_not_specialize=["offset", "shift", "slots"])
def count_digits(
    data, row_stride, stride, length, span, offset, shift, slots,
    prefixes, counts, nans, first, fullest,
    WIDTH: tl.constexpr, INFINITY: tl.constexpr, FLIP: tl.constexpr,
    LEVELS: tl.constexpr, SHARED: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """See `torch_passes.count_digits`. The grid is (rows, spans), and slots <= 2**LEVELS.

    A program counts SHARED slots in a histogram in shared memory: all of them, or else the `fullest`. The
    elements of any other slot are too small a share of the row to crowd a global counter.
    """
    row = tl.program_id(0).to(tl.int64)
    start = tl.program_id(1).to(tl.int64) * span
    stop = tl.minimum(start + span, length)
    table = row * slots * 256
    totals = tl.zeros((SHARED * 256,), tl.int32)
    nan_totals = tl.zeros((TILE,), tl.int32)
    while start < stop:
        positions = start + tl.arange(0, TILE)
        wanted = positions < stop
        _, keys = load_keys(data + row * row_stride + positions * stride, wanted, WIDTH, INFINITY, FLIP)
        if nans is not None:
            nan_totals += (wanted & (keys == (((1 << (WIDTH - 1)) - 1) ^ FLIP))).to(tl.int32)
        keys = keys >> shift
        if prefixes is None:
            bins = keys.to(tl.int32) + 128
        else:
            bins = keys.to(tl.int32) & 255
            known = prefixes + row * slots
            if LEVELS > 0:
                slot = bisect(known, slots - 1, keys >> 8, LEVELS, False)
                bins |= slot << 8
                wanted &= tl.load(known + slot).to(keys.dtype) == keys >> 8
            else:
                wanted &= tl.load(known).to(keys.dtype) == keys >> 8
        if fullest is None:
            totals += tl.histogram(bins, SHARED * 256, mask=wanted)
        else:
            place = tl.full((TILE,), -1, tl.int32)
            for each in tl.static_range(SHARED):
                place = tl.where(
                    bins >> 8 == tl.load(fullest + row * SHARED + each).to(tl.int32), each, place
                )
            totals += tl.histogram(place << 8 | bins & 255, SHARED * 256, mask=wanted & (place >= 0))
            tl.atomic_add(counts + table + bins, 1, mask=wanted & (place < 0), sem="relaxed")
        if first is not None:
            lower_firsts(first + table, bins, wanted, start + offset, TILE)
        start += TILE
    every = tl.arange(0, SHARED * 256)
    if fullest is not None:
        every = tl.load(fullest + row * SHARED + (every >> 8)).to(tl.int32) << 8 | every & 255
    tl.atomic_add(counts + table + every, totals.to(tl.int64), mask=totals > 0, sem="relaxed")
    if nans is not None:
        tl.atomic_add(nans + row, tl.sum(nan_totals).to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["buckets"])
def count_buckets(
    data, stride, length, span, splitters, buckets, counts,
    WIDTH: tl.constexpr, INFINITY: tl.constexpr, FLIP: tl.constexpr,
    LEVELS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Write how many elements of each span fall in each bucket. buckets <= 2**LEVELS."""
    program = tl.program_id(0).to(tl.int64)
    start = program * span
    stop = tl.minimum(start + span, length)
    totals = tl.zeros((1 << LEVELS,), tl.int32)
    while start < stop:
        positions = start + tl.arange(0, TILE)
        inside = positions < stop
        _, keys = load_keys(data + positions * stride, inside, WIDTH, INFINITY, FLIP)
        totals += tl.histogram(bisect(splitters, buckets - 1, keys, LEVELS, True), 1 << LEVELS, mask=inside)
        start += TILE
    every = tl.arange(0, 1 << LEVELS)
    tl.store(counts + program * buckets + every, totals.to(tl.int64), mask=every < buckets)


@triton.jit
def rank_in_bucket(bucket, buckets, TILE_BITS: tl.constexpr):
    """Count, for each element of a tile, the earlier ones in its bucket.

    Such a count has TILE_BITS bits, so one 64-bit prefix sum carries the counts of several buckets.
    """
    FIELDS: tl.constexpr = 64 // TILE_BITS
    word = bucket // FIELDS
    shift = (bucket % FIELDS * TILE_BITS).to(tl.int64)
    one = tl.full(bucket.shape, 1, tl.int64) << shift
    packed = tl.zeros(bucket.shape, tl.int64)
    current = tl.zeros((), tl.int32)
    while current * FIELDS < buckets:
        mine = word == current
        packed = tl.where(mine, tl.cumsum(tl.where(mine, one, 0), 0), packed)
        current += 1
    return ((packed - one) >> shift) & ((1 << TILE_BITS) - 1)


@triton.jit(do_not_specialize=["buckets", "kept"])
def scatter_buckets(
    data, stride, length, span, splitters, buckets, starts, kept,
    values, values_stride, indices, indices_stride,
    WIDTH: tl.constexpr, INFINITY: tl.constexpr, FLIP: tl.constexpr,
    LEVELS: tl.constexpr, TILE_BITS: tl.constexpr,
):  # fmt: skip
    """Write each span's elements, in order, from its `starts` in each bucket, up to place `kept`."""
    program = tl.program_id(0).to(tl.int64)
    start = program * span
    stop = tl.minimum(start + span, length)
    every = tl.arange(0, 1 << LEVELS)
    cursors = tl.load(starts + program * buckets + every, mask=every < buckets, other=0)
    while start < stop:
        positions = start + tl.arange(0, 1 << TILE_BITS)
        inside = positions < stop
        bits, keys = load_keys(data + positions * stride, inside, WIDTH, INFINITY, FLIP)
        bucket = bisect(splitters, buckets - 1, keys, LEVELS, True)
        # Lanes past the end come last in the tile, so they disturb no rank, and no tile follows them.
        places = tl.gather(cursors, bucket, 0) + rank_in_bucket(bucket, buckets, TILE_BITS)
        cursors += tl.histogram(bucket, 1 << LEVELS).to(tl.int64)
        inside &= places < kept
        if values is not None:
            tl.store(values + places * values_stride, bits, mask=inside)
        if indices is not None:
            tl.store(indices + places * indices_stride, positions, mask=inside)
        start += 1 << TILE_BITS
