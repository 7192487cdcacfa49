import pytest

from tercel.cache.groups import CacheGroup, CacheSpec
from tercel.cache.keys import BIGRAM, UNIGRAM
from tercel.cache.pool import PagePool
from tercel.cache.shape import PoolShape
from tercel.core.errors import InvariantError

FULL = CacheGroup(CacheSpec(1, 2), layers=1)
WINDOW = CacheGroup(CacheSpec(1, 2, window=3), layers=1)
LAZY = CacheGroup(CacheSpec(1, 2, window=3), layers=1, lazy=True)


def make_pool(pages, page_size, keys):
    return PagePool(PoolShape((FULL,), (pages,), page_size), keys)


def window_pool(window_pages, **options):
    return PagePool(PoolShape((FULL, WINDOW), (64, window_pages), page_size=1), UNIGRAM, **options)


def decode(pool, tokens):
    """Commit the tokens one at a time, and return the open lease."""
    lease = pool.open(tokens, 0, "")
    for length in range(1, len(tokens) + 1):
        assert pool.extend([(lease, length)])
        pool.commit(lease, tokens, length)
        pool.audit([lease])
    return lease


def store(pool, tokens, salt=""):
    lease = pool.open(tokens, len(tokens), salt)
    assert pool.extend([(lease, len(tokens))])
    pool.commit(lease, tokens, len(tokens))
    pool.close(lease)


def cached(pool, tokens, salt=""):
    lease = pool.open(tokens, len(tokens), salt)
    length = lease.length
    pool.close(lease)
    return length


def test_a_bigram_page_also_needs_the_token_after_it():
    for keys, expected in ((UNIGRAM, 4), (BIGRAM, 2)):
        pool = make_pool(8, 2, keys)
        store(pool, [1, 2, 3, 4, 5, 6])
        assert cached(pool, [1, 2, 3, 4, 9, 9]) == expected


def test_salts_share_nothing():
    pool = make_pool(8, 2, UNIGRAM)
    store(pool, [1, 2], "a")
    assert [cached(pool, [1, 2], salt) for salt in ("a", "b", "")] == [2, 0, 0]


def test_eviction_takes_the_least_recently_used_text_from_its_end():
    pool = make_pool(4, 1, UNIGRAM)
    store(pool, [1, 2])
    store(pool, [3, 4])
    cached(pool, [1, 2])
    store(pool, [5])
    assert (cached(pool, [1, 2]), cached(pool, [3, 4])) == (2, 1)


def test_a_lease_that_cannot_be_met_changes_nothing():
    pool = make_pool(4, 1, UNIGRAM)
    store(pool, [1, 2])
    first = pool.open([7], 0, "")
    second = pool.open([8], 0, "")
    assert not pool.extend([(first, 2), (second, 3)])
    assert (first.page_tables, pool.full.evictable, pool.full.free) == ([[]], 2, 2)


def test_the_audit_finds_a_leak_and_a_page_with_two_owners():
    pool = make_pool(4, 1, UNIGRAM)
    lease = pool.open([1], 0, "")
    pool.extend([(lease, 2)])
    pool.audit([lease])
    for leases in ([], [lease, lease]):
        with pytest.raises(InvariantError, match="accounted for"):
            pool.audit(leases)


@pytest.mark.parametrize("reuse", [True, False])
def test_a_window_group_holds_only_its_window_however_long_the_text(reuse):
    pool = window_pool(5, reuse=reuse)
    decode(pool, list(range(60)))
    assert [group.size - group.available for group in pool.groups] == [60, 4]


def test_a_hit_is_the_longest_prefix_whose_last_window_is_cached():
    pool = window_pool(8)
    tokens = list(range(20))
    pool.close(decode(pool, tokens))
    # The window group still has positions 12 to 19, so a row at 15 or later finds all that it sees.
    assert [cached(pool, tokens[:length]) for length in (20, 15, 14)] == [20, 15, 0]


def test_a_hit_falls_back_to_an_earlier_window_and_a_recomputed_one_is_cached_again():
    pool = window_pool(10)
    tokens = list(range(8))
    pool.close(decode(pool, tokens))
    cached(pool, tokens[:4])  # the pages of positions 1 to 3 are now the most recently used
    store(pool, [9] * 7)
    assert cached(pool, tokens) == 4
    store(pool, tokens)
    assert cached(pool, tokens) == 8


def test_a_lease_that_one_group_cannot_meet_takes_nothing_from_the_others():
    pool = window_pool(5)
    lease = pool.open([1], 0, "")
    assert not pool.extend([(lease, 6)])
    assert (lease.page_tables, pool.full.free) == ([[], []], 64)


def test_a_lazy_group_does_not_shorten_a_hit_and_its_progress_is_shared():
    pool = PagePool(PoolShape((FULL, LAZY), (16, 16), page_size=1), UNIGRAM)
    tokens = list(range(8))
    first = decode(pool, tokens)
    second = pool.open(tokens, 8, "")
    assert (second.length, second.written([1])) == (8, 0)
    first.mark_written([1], 5)
    assert second.written([1]) == 5
