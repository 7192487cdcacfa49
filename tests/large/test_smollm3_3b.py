"""SmolLM3-3B on its real weights. This downloads 6 GB, and transformers takes 13 GB of memory."""

import gc
import json

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tercel
from tercel.loader.hub import find_model
from tests.support.server import serve

pytestmark = pytest.mark.large

MODEL = "HuggingFaceTB/SmolLM3-3B"
TEXT = (
    "The peregrine falcon is a bird of prey that lives on every continent except Antarctica. The male, called a tercel,"
    " is about a third smaller than the female. In a dive it can pass 300 kilometres an hour.\n\n"
    "def mean(values):\n    return sum(values) / len(values)\n\nLe faucon pèlerin niche sur les falaises."
)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


def tool(name, description, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    tool("read_file", "Read a file on the user's computer.", "path"),
    tool("get_weather", "Get the current weather in a city.", "city"),
]


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def reference():
    """The text's tokens, and the logprobs of the whole vocabulary after each, from transformers in float32."""
    folder = find_model(MODEL, None, None, progress=False)
    tokens = AutoTokenizer.from_pretrained(folder).encode(TEXT)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    gc.collect()
    return tokens, logits.log_softmax(-1).numpy()


@pytest.mark.parametrize(
    ("flags", "mean_gap"),
    [({"dtype": "float32"}, 0.002), ({}, 0.03), ({"quantization": "int8"}, 0.1)],
    ids=["float32", "bf16", "int8"],
)
def test_logprobs_are_those_of_transformers(reference, flags, mean_gap):
    """float32 checks the model's mathematics. For scale: transformers' own bf16 is about 0.09 from its float32."""
    tokens, expected = reference
    with tercel.Engine(MODEL, speculative_algorithm="NONE", max_total_tokens=512, **flags) as engine:
        options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 5}
        meta = engine.generate(TEXT, {"max_new_tokens": 0}, **options)["meta_info"]
    assert [token for _, token, _ in meta["input_token_logprobs"]] == tokens
    rows = zip(expected, meta["input_token_logprobs"][1:], meta["input_top_logprobs"][1:], strict=False)
    gaps = np.array([abs(logprob - row[token]) for row, own, top in rows for logprob, token, _ in (own, *top)])
    print(f"logprobs differ by {gaps.mean():.4f} on average, and {gaps.max():.4f} at most")
    assert gaps.mean() < mean_gap
    assert gaps.max() < 25 * mean_gap


@pytest.fixture(scope="module")
def server():
    with serve("--quantization", "int8", model=MODEL) as running:
        yield running


@pytest.fixture
def chat(server):
    client = server.openai().with_options(timeout=900)
    return lambda messages, **options: client.chat.completions.create(
        model=MODEL, messages=messages, **{"temperature": 0, "max_tokens": 1000, **options}
    )


def test_it_thinks_and_its_reasoning_is_kept_apart(chat):
    deltas = [chunk.choices[0].delta for chunk in chat([user("What is 2 + 3? Be brief.")], stream=True)]
    reasoning = "".join(getattr(delta, "reasoning_content", None) or "" for delta in deltas)
    content = "".join(delta.content or "" for delta in deltas)
    assert len(reasoning) > 50
    assert "5" in content
    assert "think>" not in reasoning + content


def test_thinking_can_be_turned_off(chat):
    message = chat([user("What is the capital of France?")], extra_body=NO_THINKING).choices[0].message
    assert "Paris" in message.content
    assert not getattr(message, "reasoning_content", None)


def test_it_chooses_a_tool_by_itself_and_answers_from_the_result(chat):
    messages = [user("What is the weather in Lisbon right now?")]
    (choice,) = chat(messages, tools=TOOLS).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Lisbon"}

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"sky": "foggy", "celsius": 17}'}
    reply = chat([*messages, choice.message, result], tools=TOOLS)
    assert reply.choices[0].finish_reason == "stop"
    assert "17" in reply.choices[0].message.content
    assert reply.usage.prompt_tokens_details.cached_tokens > 200


def test_it_may_choose_no_tool(chat):
    (choice,) = chat([user("What is 7 times 6?")], tools=TOOLS, extra_body=NO_THINKING).choices
    assert not choice.message.tool_calls
    assert choice.finish_reason == "stop"
    assert choice.message.content


def test_a_schema_is_enforced_in_a_turn_that_skips_its_reasoning(chat):
    messages = [user("Name a bird."), {"role": "assistant", "content": "A falcon."}, user("Name another, as JSON.")]
    schema = TOOLS[0]["function"]["parameters"] | {"properties": {"bird": {"type": "string"}}, "required": ["bird"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "bird", "schema": schema}}
    (choice,) = chat(messages, response_format=response_format).choices
    assert choice.finish_reason == "stop"
    assert json.loads(choice.message.content)["bird"]


@pytest.mark.parametrize("temperature", [0, 0.6])
def test_speculation_changes_no_bit(server, temperature):
    def generate(**options):
        body = {
            "text": f"<|im_start|>user\nRepeat this:\n{TEXT}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n",
            "sampling_params": {"max_new_tokens": 64, "temperature": temperature, "sampling_seed": 3},
            "return_logprob": True,
            "top_logprobs_num": 3,
        }
        return server.http.post("/generate", json=body | options, timeout=900).json()["meta_info"]

    drafted = generate()
    plain = generate(speculate=False, cache_salt=f"cold {temperature}")
    assert drafted["spec_accept_length"] > 1.5
    assert (plain["cached_tokens"], plain["spec_accept_length"]) == (0, pytest.approx(1, abs=0.05))
    for key in ("output_token_logprobs", "output_top_logprobs"):
        assert drafted[key] == plain[key]
