"""Hashes, cards, KV indexers and the policy, without a network."""

import asyncio
import random
import struct

import httpx
import msgspec
import pytest
from xxhash import xxh3_64_intdigest

from tercel.cache.keys import BIGRAM, UNIGRAM, scheme_of
from tercel.core.config import EngineConfig
from tercel.core.errors import LoadError
from tercel.core.request import LogprobOptions, Request
from tercel.fleet import replicas
from tercel.fleet.app import FleetApp
from tercel.fleet.card import EventSource, read_card
from tercel.fleet.config import RouterConfig
from tercel.fleet.indexer import KvIndexer
from tercel.fleet.members import Fleet
from tercel.fleet.policy import Policy, WorkerCache
from tercel.fleet.prefix_index import Layout, chain, local_hashes
from tercel.fleet.worker import Worker
from tercel.loader.hub import find_text_files
from tercel.protocol.relay import RELAY_VERSION
from tercel.server.middleware import with_middleware
from tests.support.tiny import write_tokenizer

PROMPT = list(range(1000))


def test_hashes_follow_dynamos_formula():
    rng = random.Random(0)
    for _ in range(200):
        size = rng.choice([1, 4, 64])
        ahead = rng.randrange(2)
        salt = rng.choice(["", "tenant"])
        tokens = rng.choices([0, 1, 2**32 - 1], k=rng.randrange(200))
        seed = (1337 + (xxh3_64_intdigest(salt.encode(), 1) if salt else 0)) % 2**64
        keys = [tokens[start : start + size + ahead] for start in range(0, len(tokens) - size - ahead + 1, size)]
        expected = [xxh3_64_intdigest(b"".join(t.to_bytes(4, "little") for t in each), seed) for each in keys]
        assert local_hashes(tokens, Layout(BIGRAM if ahead else UNIGRAM, size), salt) == expected
        chained = expected[:1]
        for block in expected[1:]:
            chained.append(xxh3_64_intdigest(struct.pack("<QQ", chained[-1], block), 1337))
        assert chain(expected) == chained


# The hashes below were made by ai-dynamo-runtime 1.6.1, for these tokens in blocks of 4.
HASHED = [7, 0, 2**32 - 1, 49151, 5, 300, 300, 12, 90, 64000, 3, 8, 21]


@pytest.mark.parametrize(
    ("keys", "salt", "lora", "expected"),
    [
        (UNIGRAM, "", "", [4718432470950745452, 11769233579554262563, 17383441946207934860]),
        (BIGRAM, "", "", [18070166736773400408, 13289541984901746080, 7621190835060149903]),
        (UNIGRAM, "tenant-é", "", [8913840817983934237, 6030407222304072150, 14036969416071540296]),
        (BIGRAM, "tenant-é", "adapter", [17659262093081055261, 2080161382225992963, 15914609035924186498]),
    ],
)
def test_hashes_equal_those_of_dynamos_runtime(keys, salt, lora, expected):
    """The expected hashes come from its `compute_block_hash_for_seq`."""
    assert local_hashes(HASHED, Layout(keys, 4), salt, lora) == expected
    without_lookahead = expected[:2] if keys == BIGRAM else expected
    assert local_hashes(HASHED[:-1], Layout(keys, 4), salt, lora) == without_lookahead


def test_chained_hashes_equal_those_of_dynamos_runtime():
    """The expected hashes come from the `dump_events` of a `KvRouter` that routed the tokens without KV events."""
    expected = [4718432470950745452, 10656534378234979942, 4393827374022952563]
    assert chain(local_hashes(HASHED, Layout(UNIGRAM, 4))) == expected


def test_one_predicate_names_the_bigram_algorithms():
    assert {scheme_of(name) for name in ("EAGLE", "eagle3", "Frozen_KV_MTP", "nextn")} == {BIGRAM}
    assert {scheme_of(name) for name in ("NGRAM", "STANDALONE", "EAGLE4", "", None, 3, True, ["EAGLE"])} == {UNIGRAM}


def test_a_card_has_a_source_for_each_rank_on_the_workers_host():
    events = {"endpoint_host": "*", "endpoint_port_base": 5557, "replay_endpoint_port_base": 6000, "dp_size": 2}
    info = {"model_path": "m", "max_req_len": 99, "speculative_algorithm": "EAGLE", "page_size": 64}
    card = read_card("http://[::1]:80", info | {"kv_events": events | {"block_size": 64, "topic": "kv"}})
    assert card.layout == Layout(BIGRAM, 64)
    assert card.sources[1] == EventSource("tcp://[::1]:5558", "tcp://[::1]:6001", "kv", None)
    assert not card.can_continue(card)
    assert read_card("http://localhost", info | {"kv_events": None}).sources == (None,)
    with pytest.raises(ValueError, match="max_req_len"):
        read_card("http://localhost", {"model_path": "m"})


@pytest.mark.parametrize(
    ("url", "bound", "reached"),
    [
        ("http://[::1]:80", "127.0.0.1", "127.0.0.1"),
        ("http://127.0.0.1:80", "[::1]", "[::1]"),
        ("http://worker:80", "127.0.0.1", "worker"),
        ("http://worker:80", "::", "worker"),
        ("http://worker:80", "fd00::2", "[fd00::2]"),
    ],
)
def test_a_publishers_address_is_read_from_the_routers_side(url, bound, reached):
    info = {"model_path": "m", "max_req_len": 99, "kv_events": {"endpoint_host": bound, "endpoint_port_base": 1}}
    assert [source.endpoint for source in read_card(url, info).sources] == [f"tcp://{reached}:1"]


def test_ranks_that_publish_no_events_count_as_one_with_the_room_of_all():
    states = [{"effective_max_running_requests_per_dp": 5}] * 2
    info = {"model_path": "m", "max_req_len": 99, "max_total_num_tokens": 100, "internal_states": states}
    card = read_card("http://localhost", info)
    assert (card.sources, card.max_running, card.pool_tokens) == ((None,), 10, 200)
    events = {"endpoint_host": "*", "endpoint_port_base": 1, "dp_size": 2}
    card = read_card("http://localhost", info | {"kv_events": events})
    assert (len(card.sources), card.max_running, card.pool_tokens) == (2, 5, 200)


def test_the_router_finds_the_tokenizer_in_a_workers_download_folder(tmp_path):
    repository = tmp_path / "models--nobody--nothing"
    commit = "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/main").write_text(commit)
    folder = write_tokenizer(repository / "snapshots" / commit, 4)
    for name in ("config.json", "generation_config.json"):
        (folder / name).write_text("{}")
    assert find_text_files("nobody/nothing", None, str(tmp_path)) == folder


def test_replicas_and_their_ranks_share_the_cores(monkeypatch):
    monkeypatch.setattr(replicas, "thread_count", lambda _: 12)
    started = replicas.Replicas(EngineConfig("model", dp_size=2, tp_size=3), RouterConfig(), "")
    assert [engine.threads for engine in started._engines] == [2, 2]


@pytest.mark.parametrize(
    "url",
    ["localhost:1", "ftp://localhost", "http://a:b@localhost", "http://localhost:x", "http://é", "http://127.0.0.999"],
)
def test_a_bad_worker_url_is_refused(url):
    with pytest.raises(LoadError, match=r"--worker-urls.*not a URL"):
        RouterConfig(worker_urls=f"http://localhost:1,{url}")


def test_a_key_that_no_header_can_carry_is_refused_without_being_shown():
    with pytest.raises(LoadError, match="line break") as refusal:
        RouterConfig(api_key="sesame\n")
    assert "sesame" not in str(refusal.value)


def test_only_the_routers_own_machine_changes_the_list():
    fleet = Fleet(RouterConfig())
    app = httpx.ASGITransport(with_middleware(FleetApp(fleet), fleet.config), client=("192.0.2.1", 1))  # in-process
    request = httpx.Request("PUT", "http://router/workers", json={"url": "nowhere"})
    assert asyncio.run(app.handle_async_request(request)).status_code == 403


def test_the_log_says_when_a_prefill_worker_finds_its_decode_worker(caplog):
    fleet = Fleet(RouterConfig())
    caplog.set_level("INFO", "tercel")
    for role in ("prefill", "decode"):
        url = f"http://{role}"
        fleet.workers[url] = Worker(url, fleet.config, fleet._review)
        report = {"model_path": "m", "max_req_len": 64, "relay_version": RELAY_VERSION, "disaggregation_mode": role}
        fleet.workers[url]._accept(report)
        assert "http://prefill gets no requests" in caplog.text
        assert ("http://prefill now gets requests" in caplog.text) == (role == "decode")


def batch(*events):
    return msgspec.msgpack.encode([0.0, list(events), 0])


def stored(tokens, layout, **fields):
    count = layout.keys.whole_pages(len(tokens), layout.page_size)
    size = layout.page_size
    units = [unit if len(unit) > 1 else unit[0] for unit in layout.keys.units(tokens)][: count * size]
    event = {"type": "BlockStored", "block_hashes": list(range(count)), "parent_block_hash": None}
    return event | {"token_ids": units, "block_size": size} | fields


def cache(tokens=(), layout=Layout(UNIGRAM, 16), **fields):  # noqa: B008
    indexer = KvIndexer("worker", layout, "synced")
    assert not tokens or indexer.apply(batch(stored(tokens, layout, **fields)))
    return WorkerCache("", 0, indexer, max_running=48)


def overlap(candidate, request):
    reservation = Policy().reserve(request, [candidate])
    reservation.release()
    return reservation.overlap


@pytest.mark.parametrize("keys", [UNIGRAM, BIGRAM])
def test_overlap_is_what_the_cache_would_give(keys):
    warm = cache(PROMPT[:64], Layout(keys, 4))
    for shared in range(70):
        expected = max(min(shared, 64) - keys.lookahead, 0) // 4 * 4
        assert overlap(warm, Request("", [*PROMPT[:shared], 9999, 9999])) == expected
        assert overlap(warm, Request("", PROMPT[: shared + 1])) == expected  # the last token is always computed
        assert overlap(warm, Request("", PROMPT, logprobs=LogprobOptions(prompt_start=shared))) == expected


@pytest.mark.parametrize("other", [{"cache_salt": "a"}, {"lora_name": "a"}, {"medium": "DISK"}, {"ownership": "a"}])
def test_blocks_of_another_namespace_or_tier_do_not_match(other):
    assert overlap(cache(PROMPT, **other), Request("", PROMPT)) == 0
    assert overlap(cache(PROMPT, **other), Request("", PROMPT, cache_salt="a")) == (992 if "cache_salt" in other else 0)


@pytest.mark.parametrize("actual", [Layout(BIGRAM, 16), Layout(UNIGRAM, 64)])
def test_events_that_contradict_the_card_are_reported_and_win(actual, caplog):
    candidate = cache()
    assert candidate.indexer.apply(batch(stored(PROMPT[:641], actual)))
    assert overlap(candidate, Request("", PROMPT)) == 640
    assert candidate.indexer.contradictions == {"layout": 1}
    assert f"plain keys in blocks of 16 on its card, but {actual} in its events" in caplog.text


@pytest.mark.parametrize(
    ("payload", "kind"),
    [
        (batch(stored(PROMPT, Layout(UNIGRAM, 16), parent_block_hash=7)), "unknown_parent"),
        (batch(stored(PROMPT, Layout(UNIGRAM, 16), block_size=0)), "unreadable"),
        (batch(stored([-1] * 16, Layout(UNIGRAM, 16))), "unreadable"),
        (batch(7), "unreadable"),
        (b"\xc1", "unreadable"),
    ],
    ids=["orphan", "size", "token", "event", "bytes"],
)
def test_a_batch_that_cannot_be_used_is_counted(payload, kind):
    indexer = cache().indexer
    assert not indexer.apply(payload)
    assert (indexer.contradictions, indexer.index.hashes) == ({kind: 1}, set())


@pytest.mark.parametrize(
    ("states", "predicted", "reported", "drifting"), [(None, 900, 64, True), (8, 900, 64, False), (8, 64, 900, True)]
)
def test_a_hit_that_ends_at_an_earlier_snapshot_is_no_drift(states, predicted, reported, drifting):
    card = read_card("http://127.0.0.1:1", {"max_req_len": 9, "model_path": "m", "max_mamba_cache_size": states})
    indexer = KvIndexer("worker", card.layout, "synced", card.recurrent)
    for _ in range(16):
        indexer.check(predicted, reported)
    assert indexer.drifting == drifting


def test_a_warm_worker_wins_until_its_load_outweighs_the_hit():
    policy = Policy()
    cold = cache()
    warm = cache(PROMPT)
    caches = [cold, warm]
    reservations = []
    for _ in range(40):
        reservations.append(policy.reserve(Request("", PROMPT), caches))
        reservations[-1].end_prefill()
    assert {reservation.cache for reservation in reservations[:8]} == {warm}
    assert abs(cold.requests - warm.requests) <= 1
    for reservation in reservations:
        reservation.release()
    assert [(each.requests, each.prompt_tokens, each.prefill_tokens, each.arriving) for each in caches] == [
        (0, 0, 0, {})
    ] * 2


def test_a_burst_follows_its_prefix_before_any_event_and_others_avoid_the_queue():
    policy = Policy()
    caches = [cache(), cache()]
    first, second, other = (policy.reserve(Request("", prompt), caches) for prompt in (PROMPT, PROMPT, PROMPT[::-1]))
    assert (second.cache, second.overlap, second.held) == (first.cache, 992, 0)
    assert other.cache is not first.cache


def test_round_robin_ignores_the_cache_but_still_predicts():
    policy = Policy(round_robin=True)
    caches = [cache(), cache(PROMPT), cache()]
    reservations = [policy.reserve(Request("", PROMPT), caches) for _ in range(6)]
    assert [reservation.cache for reservation in reservations] == caches * 2
    assert [reservation.overlap for reservation in reservations[:3]] == [0, 992, 0]
