"""What a sum in bfloat16 must give, by ml_dtypes."""

import ml_dtypes
import numpy as np

_SPECIAL = np.array(
    [
        # Ties that go down and up, their neighbours, the largest number, and infinity.
        *(0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF, 0x7F7FFFFF, 0xFF800000),
        # NaNs that a plain carry would make an infinity and a zero.
        *(0x7F800001, 0xFFFFFFFF),
    ],
    np.uint32,
).view(np.float32)


@np.errstate(all="ignore")
def rounded(values):
    return np.asarray(values, np.float32).astype(ml_dtypes.bfloat16).astype(np.float32)


def bits(values):
    """All NaNs count as one."""
    return np.where(np.isnan(values), np.float32("nan"), values).view(np.uint32)


def terms_of(rank, size):
    """Of many magnitudes. A long one starts with rank 1's hard cases, and the others' zeros."""
    random = np.random.default_rng([rank, size])
    values = np.float32(random.normal(size=size) * 10.0 ** random.integers(-3, 3, size))
    if size >= len(_SPECIAL):
        values[: len(_SPECIAL)] = _SPECIAL if rank == 1 else 0
    return values


@np.errstate(all="ignore")
def sum_in_rounds(terms, factors):
    """In each round, so many neighbours are added in float32, and their sum is rounded."""
    for factor in factors:
        terms = [rounded(sum(terms[n : n + factor])) for n in range(0, len(terms), factor)]
    (total,) = terms
    return total
