import pytest

from tercel.cache.events import Journal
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


def decode(pool, tokens, prompt_length=0):
    """Commit the tokens one at a time, and return the open lease."""
    lease = pool.open(tokens, prompt_length, "")
    for length in range(lease.length + 1, len(tokens) + 1):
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
    # Pages that slid out were evicted newest first, so the window group has positions 0 to 2, and 15 to 19.
    assert [cached(pool, tokens[:length]) for length in (20, 18, 17)] == [20, 18, 3]


def test_a_long_text_evicts_its_own_old_pages_before_the_last_windows_of_others():
    pool = window_pool(16)
    texts = [[first] * 15 for first in range(3)]
    for text in texts:
        pool.close(decode(pool, text))
    assert [cached(pool, text) for text in texts] == [15, 15, 15]


def test_the_windows_behind_a_branch_and_behind_a_prompt_outlast_other_old_pages():
    pool = window_pool(20)
    system = list(range(1, 11))
    pool.close(decode(pool, [9] * 15))  # fills the group
    pool.close(decode(pool, system + [20] * 10))
    prompt = system + [21] * 6
    pool.close(decode(pool, prompt + [22] * 8, prompt_length=len(prompt)))
    assert [cached(pool, text) for text in ([*system, 23], [*prompt, 23])] == [10, 16]


def test_a_text_that_has_lost_its_last_window_leaves_the_tree_and_the_events():
    journal = Journal(UNIGRAM, page_size=1)
    pool = window_pool(6, journal=journal)
    for first in (1, 2):
        pool.close(decode(pool, [first] * 12))
    changes = [(kind, block.key) for kind, block in journal.take() if block]
    assert changes.count(("stored", (1,))) == changes.count(("removed", (1,))) == 12
    assert (cached(pool, [2] * 12), pool.full.evictable) == (12, 12)


def test_usage_is_that_of_the_fullest_group():
    pool = window_pool(8)
    decode(pool, [1, 2, 3, 4])
    assert pool.usage() == (32, 0, 32)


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
