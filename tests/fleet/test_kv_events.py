"""The publisher, on the fake model and over real sockets."""

import contextlib
import hashlib
import json
import random
import subprocess
import sys
from collections import Counter

import msgspec
import pytest
import zmq

from tercel.cache.events import Journal
from tercel.cache.keys import BIGRAM, UNIGRAM, scheme_of
from tercel.cache.publisher import END_OF_REPLAY, SNAPSHOT
from tercel.core.errors import LoadError
from tercel.protocol.sglang.status import server_info
from tests.engine.test_schedules import random_groups, random_request
from tests.support.fake import fake_engine
from tests.support.running import request, run, step


@contextlib.contextmanager
def publishing(algorithm="NONE", events=None, **flags):
    """Yield a loop, and a function that asks its replay socket and returns the replies."""
    config = json.dumps({"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0"} | (events or {}))
    with (
        contextlib.closing(fake_engine(algorithm, kv_events_config=config, **flags)) as loop,
        socket(zmq.DEALER) as peer,
    ):
        peer.connect(loop.publisher.replay_endpoint)

        def ask(what):
            peer.send_multipart([b"", what if what == SNAPSHOT else what.to_bytes(8)])
            return peer.recv_multipart() if what == SNAPSHOT else list(iter(peer.recv_multipart, END_OF_REPLAY))

        yield loop, ask


def socket(kind):
    opened = zmq.Context.instance().socket(kind)
    opened.rcvtimeo = 60_000
    opened.linger = 0
    return opened


def events_of(frames):
    return msgspec.msgpack.decode(frames[-1])[1]


def apply(blocks, events):
    """Keep hash -> (salt, the keys from the root down), and refuse whatever a strict consumer would."""
    for event in events:
        if event["type"] == "AllBlocksCleared":
            blocks.clear()
        elif event["type"] == "BlockRemoved":
            for block in event["block_hashes"]:
                gone = blocks.pop(block)
                assert all(path[:-1] != gone for path in blocks.values()), "a parent went before its child"
        else:
            size = event["block_size"]
            parent = event["parent_block_hash"]
            path = (event.get("cache_salt", ""),) if parent is None else blocks[parent]
            assert path[0] == event.get("cache_salt", "")
            assert len(event["token_ids"]) == size * len(event["block_hashes"])
            for index, block in enumerate(event["block_hashes"]):
                units = event["token_ids"][index * size : (index + 1) * size]
                key = (*(pair[0] for pair in units), units[-1][1]) if isinstance(units[0], list) else tuple(units)
                assert block not in blocks
                path = blocks[block] = (*path, key)
    return blocks


def paths_of(loop):
    """The tree's paths. Of a model with recurrent layers, only those that end in a snapshot or lead to one."""
    states = loop.runner.target.store.states
    pending = [(key, node) for key, node in loop.scheduler.pool.cache.tree._roots.items()]
    paths = set()
    while pending:
        path, node = pending.pop()
        if states is None or node.pages[states.group]:
            paths.update(path[:length] for length in range(2, len(path) + 1))
        pending += [((*path, key), child) for key, child in node.children.items()]
    return sorted(paths)


@pytest.mark.parametrize("algorithm", ["NONE", "NGRAM", "STANDALONE", "EAGLE"])
def test_after_every_step_the_events_and_the_snapshot_equal_the_tree(algorithm):
    seen = Counter()
    for seed in range(25):
        rng = random.Random(f"{algorithm} {seed}")
        flags = {
            "tokens": rng.choice([32, 48, 64]),
            "page_size": rng.choice([1, 2, 3, 4]),
            "speculative_adaptive": False,
        }
        flags |= {"chunked_prefill_size": rng.choice([3, 17, -1]), "schedule_conservativeness": 0.0}
        flags |= random_groups(rng, algorithm) | {"spare_pages": rng.choice([0, 4])}
        with publishing(algorithm, **flags) as (loop, ask):
            assert scheme_of(algorithm) == loop.scheduler.pool.keys
            stems = [rng.choices(range(1, 6), k=24) for _ in range(2)]
            arriving = [random_request(rng, rid, stems, loop.info.room) for rid in range(8)]
            blocks = {}
            sequence = 0
            answers = {}
            while arriving or loop.busy:
                while arriving and rng.random() < 0.3:
                    loop.add(arriving.pop())
                if rng.random() < 0.05:
                    loop.abort(str(rng.randrange(8)))
                step(loop, answers)
                seen["flushes"] += rng.random() < 0.1 and loop.flush_cache()
                for frames in ask(sequence):
                    assert int.from_bytes(frames[2]) == sequence
                    seen.update(event["type"] for event in events_of(frames))
                    apply(blocks, events_of(frames))
                    sequence += 1
                assert sorted(blocks.values()) == paths_of(loop), f"schedule {seed}"
                snapshot = ask(SNAPSHOT)
                assert snapshot[:3] == [b"", loop.publisher.boot_id.encode(), sequence.to_bytes(8)]
                assert apply({0: "stale"}, events_of(snapshot)) == blocks
            assert len(blocks) == len(list(loop.scheduler.pool.cache.tree)), "a text without a snapshot stayed cached"
            seen["retractions"] += loop.load().retractions
    assert all(seen[name] > 3 for name in ("BlockStored", "BlockRemoved", "flushes", "retractions")), seen


def stored_event(keys, salt="", namespaced=False):
    journal = Journal(keys, 2, namespaced)
    tokens = [10, 20, 30, 40, 50, 60]
    for page in range(keys.whole_pages(len(tokens), 2)):
        journal.stored(page, page - 1 if page else None, keys.page_key(tokens, page, 2), salt)
    _, event = msgspec.msgpack.decode(msgspec.msgpack.encode(journal.as_events(journal.take())))
    return event


def test_hashes_and_fields_are_sglangs():
    """The numbers follow from the formulas in SGLang 1.0.1's source."""
    assert list(stored_event(BIGRAM).items()) == [
        ("type", "BlockStored"),
        ("block_hashes", [-8847804484166691499, 4989791362144317498]),
        ("parent_block_hash", None),
        ("token_ids", [[10, 20], [20, 30], [30, 40], [40, 50]]),
        ("block_size", 2),
        ("lora_id", None),
        ("medium", "GPU"),
    ]
    assert stored_event(UNIGRAM)["block_hashes"] == [978178666101069530, -895308556211281782, -8033692805846017938]
    salted = [-9037133763150204338, 8723763403047290534, 2078708365217685883]
    assert stored_event(UNIGRAM, "a")["block_hashes"] == salted
    seed = hashlib.sha256(b"sglang-kv-event-namespace-v1" + bytes([0, 1, 1, 0, 0, 0, 0, 0, 0, 0]) + b"a").digest()
    digests = [hashlib.sha256(seed + block.to_bytes(8, signed=True)).digest() for block in salted]
    expected = [int.from_bytes(digest[:8], signed=True) for digest in digests]
    assert stored_event(UNIGRAM, "a", namespaced=True)["block_hashes"] == expected


def test_a_subscriber_finds_the_publisher_and_gets_what_replay_gives():
    with publishing(events={"topic": "kv", "buffer_steps": 2}, page_size=2) as (loop, ask), socket(zmq.SUB) as live:
        where = server_info(loop.info, loop.load())["kv_events"]
        assert (where["endpoint_host"], where["topic"], where["block_size"]) == ("127.0.0.1", "kv", 2)
        assert loop.publisher.replay_endpoint == f"tcp://127.0.0.1:{where['replay_endpoint_port_base']}"
        live.subscribe(b"kv")
        live.connect(f"tcp://127.0.0.1:{where['endpoint_port_base']}")
        while not live.poll(20):  # a subscription takes effect some time after the connection
            loop.flush_cache()
        run(loop, [request([1, 2, 3], max_new_tokens=8, ignore_eos=True)])
        older, newest = ask(0)  # the start has left the buffer
        frames = list(iter(live.recv_multipart, newest[1:]))
        assert frames[-1] == older[1:]
        assert events_of(newest)[0]["type"] == "BlockStored"


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("zmq", "JSON is malformed"),
        ('{"endpoint": "tcp://127.0.0.1:0"}', "publisher"),
        ('{"publisher": "kafka"}', "kafka"),
        ('{"publisher": "zmq", "port": 1}', "port"),
        ('{"publisher": "zmq", "hwm": 0}', "hwm"),
        ('{"publisher": "zmq", "endpoint": "tcp://127.0.0.1"}', "HOST:PORT"),
        ('{"publisher": "zmq", "endpoint": "5557"}', "cannot bind 5557"),
        ('{"publisher": "zmq", "endpoint": "tcp://127.0.0.1:0", "replay_endpoint": "x"}', "cannot bind x"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_cause(config, cause):
    with pytest.raises(LoadError, match=f"--kv-events-config.*{cause}"):
        fake_engine(kv_events_config=config)


def test_a_port_is_refused_while_taken_and_free_after_closing():
    with publishing() as (loop, _):
        same_port = {"endpoint": loop.publisher.endpoint}
        with pytest.raises(LoadError, match="in use"), publishing(events=same_port):
            pass
    with publishing(events=same_port) as (successor, _):
        assert successor.info.kv_events["boot_id"] != loop.info.kv_events["boot_id"]


def test_without_the_flag_nothing_is_hashed_or_imported():
    assert fake_engine(kv_events_config='{"publisher": "null"}').publisher is None
    check = "import sys, tercel.engine.build; assert 'zmq' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
