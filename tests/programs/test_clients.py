"""The examples of docs/clients.md, and the vendors' SDKs on real weights."""

import re
import shlex
from pathlib import Path

import anthropic
import openai
import pydantic
import pytest

from tercel.cli.app import app
from tests.support.scripted import serve_scripted, written_call

PAGE = (Path(__file__).parents[2] / "docs/clients.md").read_text(encoding="utf-8")
STORY = "Ada keeps bees in Lisbon, and sells their honey at the market on Sundays. " * 4
QUESTION = [{"role": "user", "content": f"{STORY}Where does Ada live?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Lisbon", "Paris"]}}, "required": ["city"]}


class Answer(pydantic.BaseModel):
    keeps_bees: bool


def example(heading, language="python"):
    return re.search(rf"# {re.escape(heading)}\n.*?```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def documented_environment(url):
    settings = " ".join(re.findall(r"\$ export (.*)", PAGE)).replace("http://127.0.0.1:30000", url)
    environment = dict(setting.split("=") for setting in settings.split())
    assert (environment["OPENAI_BASE_URL"], environment["ANTHROPIC_BASE_URL"]) == (f"{url}/v1", url)
    return environment | {"NO_PROXY": "127.0.0.1"}


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(heading, url):
        for name, value in documented_environment(url).items():
            monkeypatch.setenv(name, value)
        exec(example(heading), {})
        return capsys.readouterr().out

    return run


@pytest.fixture(scope="module")
def scripted():
    with serve_scripted() as served:
        yield served


@pytest.mark.parametrize("heading", ["openai", "anthropic"])
def test_an_sdks_example_prints_the_answer(scripted, run_example, heading):
    scripted.engine.say("Air scatters blue light.")
    assert run_example(heading, scripted.url) == "Air scatters blue light."


def test_the_frameworks_examples_run_their_tool_loops(scripted, run_program, tmp_path):
    """One process runs both, because most of the time goes on imports."""
    headings = ["OpenAI Agents SDK", "pydantic-ai"]
    call = written_call("weather", city="Paris")
    turns = [call, f"<think>I need the tool.</think>{call}"]  # the Agents SDK turns reasoning off by default
    scripted.engine.reset()
    for heading, turn in zip(headings, turns, strict=True):
        scripted.engine.say(turn)
        scripted.engine.say(f"Mild, says {heading}.")
    (tmp_path / "examples.py").write_text("\n".join(map(example, headings)))
    printed = run_program("python", "examples.py", env=documented_environment(scripted.url))

    assert printed.splitlines() == [f"Mild, says {heading}." for heading in headings]
    prompts = scripted.engine.prompts
    for turn, first, second in zip(turns, prompts[::2], prompts[1::2], strict=True):
        assert second.startswith(first.removesuffix("<think></think>") + turn)  # only the open turn has that block
        assert "It is 19 degrees in Paris." in second


@pytest.mark.parametrize(("heading", "port"), [("Coming from vLLM", 8000), ("Coming from llama.cpp", 8080)])
def test_another_servers_command_and_request_work(server, run_example, monkeypatch, heading, port):
    assert run_example(heading, server.url) in ("yes\n", "no\n")

    launched = []
    monkeypatch.setattr("tercel.server.launch.launch", lambda *configs, **_: launched.extend(configs))
    app(shlex.split(example(heading, "console").removeprefix("$ tercel")), standalone_mode=False)
    engine_config, server_config = launched
    assert (engine_config.context_length, server_config.port) == (8192, port)


def test_the_three_apis_give_one_answer_and_share_the_cache(server):
    client = server.openai()
    chat = client.chat.completions.create(model="any", messages=QUESTION, max_tokens=40, temperature=0, stop=".")
    greedy = {"temperature": 0, "stop": ".", "stop_sequences": ["."]}
    with client.responses.stream(model="any", input=QUESTION, max_output_tokens=40, extra_body=greedy) as stream:
        response = stream.get_final_response()
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    with messages.stream(model="any", messages=QUESTION, max_tokens=40, extra_body=greedy) as stream:
        message = stream.get_final_message()

    assert message.content[0].text == response.output_text == chat.choices[0].message.content
    cached = message.usage.cache_read_input_tokens
    assert message.usage.input_tokens + cached == response.usage.input_tokens == chat.usage.prompt_tokens
    assert cached == response.usage.input_tokens_details.cached_tokens > chat.usage.prompt_tokens / 2


def test_forced_calls_and_schemas_hold_on_real_weights(server):
    greedy = {"model": "any", "extra_body": {"temperature": 0}}
    messages = anthropic.Anthropic(base_url=server.url, api_key="none").messages
    tools = [{"name": "locate", "input_schema": CITY}]
    choice = {"type": "tool", "name": "locate"}
    with messages.stream(**greedy, messages=QUESTION, max_tokens=60, tools=tools, tool_choice=choice) as stream:
        message = stream.get_final_message()
    assert message.stop_reason == "tool_use"
    assert message.content[-1].input in ({"city": "Lisbon"}, {"city": "Paris"})

    with server.openai().responses.stream(**greedy, input=QUESTION, text_format=Answer) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Answer)


def test_a_grammar_that_the_engine_refuses_is_a_400_on_a_stream(server):
    with pytest.raises(openai.BadRequestError):
        server.openai().responses.create(model="any", input="Hi", stream=True, extra_body={"regex": "("})
