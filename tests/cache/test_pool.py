import pytest

from tercel.cache.keys import BIGRAM, UNIGRAM
from tercel.cache.pool import PagePool
from tercel.core.errors import InvariantError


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
        pool = PagePool(8, 2, keys)
        store(pool, [1, 2, 3, 4, 5, 6])
        assert cached(pool, [1, 2, 3, 4, 9, 9]) == expected


def test_salts_share_nothing():
    pool = PagePool(8, 2, UNIGRAM)
    store(pool, [1, 2], "a")
    assert [cached(pool, [1, 2], salt) for salt in ("a", "b", "")] == [2, 0, 0]


def test_eviction_takes_the_least_recently_used_text_from_its_end():
    pool = PagePool(4, 1, UNIGRAM)
    store(pool, [1, 2])
    store(pool, [3, 4])
    cached(pool, [1, 2])
    store(pool, [5])
    assert (cached(pool, [1, 2]), cached(pool, [3, 4])) == (2, 1)


def test_a_lease_that_cannot_be_met_changes_nothing():
    pool = PagePool(4, 1, UNIGRAM)
    store(pool, [1, 2])
    first = pool.open([7], 0, "")
    second = pool.open([8], 0, "")
    assert not pool.extend([(first, 2), (second, 3)])
    assert (first.pages, pool.evictable, pool.free) == ([], 2, 2)


def test_the_audit_finds_a_leak_and_a_page_with_two_owners():
    pool = PagePool(4, 1, UNIGRAM)
    lease = pool.open([1], 0, "")
    pool.extend([(lease, 2)])
    pool.audit([lease])
    for leases in ([], [lease, lease]):
        with pytest.raises(InvariantError, match="accounted for"):
            pool.audit(leases)
