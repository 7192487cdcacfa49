"""Gaps, flushes and restarts, against Tercel's publisher and against a mock of SGLang's."""

import asyncio
import contextlib
import threading

import pytest

from tercel.cache.keys import BIGRAM, UNIGRAM
from tercel.fleet.card import EventSource
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.prefix_index import Layout, chain, local_hashes
from tercel.fleet.subscriber import KvSubscriber
from tests.fleet.mock_sglang import BLOCK, MockPublisher
from tests.fleet.test_kv_events import publishing
from tests.support.running import request, run
from tests.support.server import wait_for

A, B, C = ([first, *range(1, 12), 1] for first in (1, 2, 3))
NEVER = 3600  # as the interval between a subscriber's own checks


@pytest.fixture
def stack():
    with contextlib.ExitStack() as opened:
        yield opened


def follow(stack, source, keys=UNIGRAM, interval=0.02):
    indexer = KvIndexer("worker", Layout(keys, BLOCK), "syncing")
    loop = stack.enter_context(asyncio.Runner()).get_loop()
    task = loop.create_task(KvSubscriber(source, indexer, interval).run())
    thread = threading.Thread(target=loop.run_until_complete, args=(asyncio.wait([task]),))
    thread.start()
    stack.callback(thread.join)
    stack.callback(loop.call_soon_threadsafe, task.cancel)
    return indexer


def source_of(mock):
    return EventSource(
        f"tcp://127.0.0.1:{mock.port}", mock.replay_port and f"tcp://127.0.0.1:{mock.replay_port}", "", None
    )


def expect(indexer, state, *prompts):
    hashes = {block for prompt in prompts for block in chain(local_hashes(prompt, indexer.index.layout))}
    wait_for(lambda: (indexer.state, indexer.index.hashes) == (state, hashes), f"{len(hashes)} blocks, {state}")


@pytest.mark.parametrize("old", [False, True], ids=["maps", "arrays"])
@pytest.mark.parametrize("keys", [UNIGRAM, BIGRAM], ids=["plain", "bigram"])
def test_replay_mends_a_late_start_and_a_gap(stack, old, keys):
    mock = MockPublisher(stack, bigram=keys == BIGRAM, old=old)
    mock.store(A[:6])
    indexer = follow(stack, source_of(mock), keys, interval=NEVER)
    expect(indexer, "synced", A[:6])
    mock.wait_for_subscriber()
    mock.store(A[:10], lose=True)
    mock.store(A)
    mock.store(B)
    expect(indexer, "synced", A, B)
    mock.evict(A)
    expect(indexer, "synced", B)
    mock.flush()
    expect(indexer, "synced")
    assert (indexer.resyncs, indexer.contradictions) == (1, {})


def test_a_lost_last_batch_and_a_restart_that_nobody_heard_are_found(stack):
    mock = MockPublisher(stack)
    indexer = follow(stack, source_of(mock))
    mock.store(A, lose=True)
    expect(indexer, "synced", A)
    with contextlib.ExitStack() as briefly:  # a new life that is already further along than the old
        successor = MockPublisher(briefly)
        successor.store(B)
        successor.store(C)
    mock.batches = successor.batches
    expect(indexer, "synced", B, C)
    mock.restart(lose=True)
    expect(indexer, "synced")


@pytest.mark.parametrize("replay", [True, False], ids=["short buffer", "no replay"])
def test_an_sglang_index_that_cannot_be_mended_is_cleared_and_degraded_until_a_flush(stack, replay, caplog):
    mock = MockPublisher(stack, replay=replay)
    mock.retained = 1
    indexer = follow(stack, source_of(mock), interval=NEVER)
    mock.wait_for_subscriber()
    expect(indexer, "synced" if replay else "degraded")
    mock.flush()
    mock.store(A[:8])
    expect(indexer, "synced", A[:8])
    mock.store(B, lose=True)
    mock.store(C)
    expect(indexer, "degraded", C)
    assert "degraded" in caplog.text
    mock.store(A)  # under a parent that the index has lost
    mock.evict(C)
    expect(indexer, "degraded")
    mock.restart()
    mock.store(B)
    expect(indexer, "synced", B)
    assert not indexer.contradictions


def test_a_tercel_worker_mends_with_a_snapshot_what_replay_cannot(stack):
    loop, _ = stack.enter_context(publishing("EAGLE", {"buffer_steps": 1}, page_size=BLOCK, chunked_prefill_size=BLOCK))
    publisher = loop.publisher
    run(loop, [request(A, max_new_tokens=1)])
    unheard = EventSource("inproc://silence", publisher.replay_endpoint, "", publisher.boot_id)
    indexer = follow(stack, unheard, BIGRAM, interval=0.2)
    expect(indexer, "synced", A)
    run(loop, [request(B, max_new_tokens=1)])
    expect(indexer, "synced", A, B)
    assert indexer.resyncs >= 2
    stale = follow(stack, EventSource(publisher.endpoint, publisher.replay_endpoint, "", "an earlier boot"), BIGRAM)
    expect(stale, "degraded")
