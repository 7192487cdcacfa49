"""SGLang's own routes."""

import json
import math

import pytest

from tests.server.client import (
    ENDLESS,
    LOOP,
    complete,
    generate,
    load,
    only,
    open_stream,
    post,
    wait_until_open,
)
from tests.support.server import SMALL_MODEL

LOGPROBS = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [5, 6], "logprob_start_len": 37}


def test_generate_reports_text_ids_and_acceptance(lookup):
    reply = generate(lookup, params={"max_new_tokens": 20}, rid="mine")
    meta = reply["meta_info"]
    assert reply["text"] == post(lookup, "/detokenize", {"tokens": reply["output_ids"]})["text"]
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 40, 20)
    assert meta["finish_reason"] == {"type": "length", "length": 20, "ignored_stop": None}
    histogram = meta["spec_correct_drafts_histogram"]
    assert sum(histogram) == meta["spec_verify_ct"]
    assert sum(count * drafts for drafts, count in enumerate(histogram)) == meta["spec_num_correct_drafts"] > 0
    assert meta["spec_accept_length"] == 20 / meta["spec_verify_ct"]


def test_passes_without_drafts_are_counted(plain):
    meta = generate(plain, params={"max_new_tokens": 5, "stream_interval": 4})["meta_info"]
    assert (meta["spec_verify_ct"], meta["spec_num_proposed_drafts"]) == (4, 0)


def test_logprob_entries(lookup):
    meta = generate(lookup, params={"max_new_tokens": 3}, return_text_in_logprobs=True, **LOGPROBS)["meta_info"]
    assert [text for _, _, text in meta["input_token_logprobs"]] == [" blue", " black", " white"]
    assert [meta["input_token_logprobs"][0][0], meta["input_top_logprobs"][0]] == [None, None]
    assert [top[0] for top in meta["output_top_logprobs"]] == meta["output_token_logprobs"]
    assert [[token for _, token, _ in row] for row in meta["output_token_ids_logprobs"]] == [[5, 6]] * 3
    assert meta["output_token_logprobs_length"] == 3


def test_logprobs_follow_temperature_unless_raw(lookup, one_slot):
    def gap(server, temperature):
        params = {"max_new_tokens": 1, "temperature": temperature}
        ((best, second),) = generate(server, params=params, **LOGPROBS)["meta_info"]["output_top_logprobs"]
        return best[0] - second[0]

    assert math.isclose(gap(lookup, 2), gap(lookup, 0) / 2, rel_tol=1e-4)
    assert gap(one_slot, 2) == gap(lookup, 0)


def test_streams_are_cumulative_or_incremental(lookup, one_slot):
    ask = {"params": {"max_new_tokens": 12}, **LOGPROBS}
    whole = generate(lookup, **ask)
    cumulative, incremental = (generate(server, stream=True, **ask) for server in (lookup, one_slot))
    assert all(whole["text"].startswith(chunk["text"]) for chunk in cumulative)
    assert cumulative[-1]["output_ids"] == whole["output_ids"]
    assert "".join(chunk["text"] for chunk in incremental) == whole["text"]
    for key in ("input_token_logprobs", "output_token_logprobs", "output_top_logprobs"):
        assert cumulative[-1]["meta_info"][key] == whole["meta_info"][key]
        assert [entry for chunk in incremental for entry in chunk["meta_info"][key]] == whole["meta_info"][key]


def test_a_batch_takes_values_per_prompt(lookup):
    params = [{"max_new_tokens": 1, "temperature": 0}, {"max_new_tokens": 2, "temperature": 0, "n": 2}]
    body = {"text": [LOOP, LOOP], "sampling_params": params, "return_logprob": [True, False], "rid": "batch"}
    replies = post(lookup, "/generate", body)
    assert [reply["text"] for reply in replies] == [" red", " red green", " red green"]
    assert [reply["meta_info"]["id"] for reply in replies] == ["batch_0", "batch_1_0", "batch_1_1"]
    assert ["output_token_logprobs" in reply["meta_info"] for reply in replies] == [True, False, False]
    chunks = post(lookup, "/generate", body | {"stream": True})
    assert {chunk["index"]: chunk["text"] for chunk in chunks} == {0: " red", 1: " red green", 2: " red green"}


@pytest.mark.parametrize("abort", [{"rid": "doo"}, {"abort_all": True}], ids=str)
def test_abort_request(lookup, abort):
    with open_stream(lookup, ENDLESS | {"rid": "doomed"}) as events:
        assert "already in use" in lookup.http.post("/generate", json={"text": "a", "rid": "doomed"}).text
        for harmless in ({"rid": ""}, {"rid": "other"}):
            assert lookup.http.post("/abort_request", json=harmless).status_code == 200
        assert lookup.http.post("/flush_cache").status_code == 400
        assert load(lookup)["num_running_reqs"] == 1
        lookup.http.post("/abort_request", json=abort)
        *_, last, _ = events
    assert only(json.loads(last))["finish_reason"] == "abort"


def test_flush_cache(small_pool):
    complete(small_pool, max_tokens=1)
    assert load(small_pool)["kv_evictable_tokens"] > 0
    assert small_pool.http.get("/flush_cache").text.startswith("Cache flushed.")
    assert load(small_pool)["kv_available_tokens"] == 256


def test_health_generate_really_generates(plain):
    def generated():
        return plain.http.get("/server_info").json()["internal_states"][0]["load"]["generated_tokens"]

    wait_until_open(plain, 0)
    before = generated()
    assert plain.http.get("/health_generate").status_code == 200
    assert generated() == before + 1


def test_information_routes(plain, self_draft):
    server = plain.http.get("/server_info").json()
    other = self_draft.http.get("/get_server_info").json()
    assert (server["speculative_algorithm"], other["speculative_algorithm"]) == ("NONE", "STANDALONE")
    assert server["numerics_fingerprint"] == other["numerics_fingerprint"]
    assert server["max_total_num_tokens"] == 8192
    model = plain.http.get("/model_info").json()
    assert model == plain.http.get("/get_model_info").json()
    assert (model["model_path"], model["architectures"]) == (SMALL_MODEL, ["LlamaForCausalLM"])
    assert model["tool_call_parser"] == "smollm2"


def test_tokenize_round_trips(plain):
    texts = ["é 🦅 <|im_end|>", ""]
    reply = post(plain, "/v1/tokenize", {"prompt": texts})
    assert reply["count"] == [len(ids) for ids in reply["tokens"]]
    assert post(plain, "/v1/detokenize", {"tokens": reply["tokens"], "skip_special_tokens": False})["text"] == texts
