"""The facts of the `tercel` command and the `tercel` package."""

import asyncio
import inspect
import re
import shlex

import typer

import tercel as package
from tercel.cli.app import app
from tests.release import requests
from tests.release.facts import shape, tercel

# SGLang's flags that no --help lists. The first are ignored with a warning. The second are accepted while they are off.
_IGNORED = """
    --enable-metrics --enable-cache-report --enable-deterministic-inference --enable-mixed-chunk --trust-remote-code
    --attention-backend=triton --sampling-backend=pytorch --cuda-graph-max-bs=8 --cuda-graph-max-bs-decode=8
    --speculative-attention-mode=decode --speculative-draft-attention-backend=triton --disable-decode-cuda-graph
    --disable-prefill-cuda-graph --enable-torch-compile --skip-server-warmup --num-reserved-decode-tokens=8
    --disaggregation-decode-polling-interval=2 --disaggregation-decode-enable-radix-cache
    --disaggregation-transfer-backend=nixl --disaggregation-ib-device=mlx5_0 --grammar-backend=xgrammar
    --schedule-policy=lpm --max-prefill-tokens=64 --load-balance-method=round_robin
    --speculative-use-rejection-sampling --speculative-use-block-verification --speculative-adaptive-config=a.json
    --speculative-ngram-match-type=BFS --speculative-ngram-capacity=9 --speculative-ngram-min-bfs-breadth=1
    --speculative-ngram-max-bfs-breadth=2 --speculative-ngram-max-trie-depth=3 --random-seed=1 --stream-interval=2
    --decode-log-interval=9
"""
_OFF = """
    --pp-size=1 --pipeline-parallel-size=1 --base-gpu-id=0 --json-model-override-args={} --kv-cache-dtype=auto
    --speculative-draft-load-format=auto --speculative-draft-kv-cache-dtype=auto
    --speculative-accept-threshold-single=1.0 --speculative-accept-threshold-acc=1.0
"""
SGLANG_FLAGS = shlex.split(_IGNORED + _OFF)
_KEYWORDS_THAT_ARE_OFF = {
    **dict.fromkeys(("enable_lora", "is_embedding", "enable_multimodal", "skip_tokenizer_init"), False),
    **dict.fromkeys(("enable_hierarchical_cache", "enable_priority_scheduling", "allow_auto_truncate"), False),
    **dict.fromkeys(("lora_paths", "tokenizer_path", "preferred_sampling_params", "admin_api_key")),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "config")),
    "disaggregation_decode_enable_offload_kvcache": False,
}
_REFUSAL = re.compile("is not a flag|is not supported|must be")


def observe_commands(empty_folder):
    facts = {}
    _observe_command([], facts)
    for command in ("serve", "generate", "dynamo"):
        refusal = tercel(command, *SGLANG_FLAGS, "--help").stderr.partition("rror: ")[2]
        facts[f"tercel {command}"].add(f"SGLang's flags: {refusal or 'accepted'}")
    for flag in ("--tool-call-parser", "--reasoning-parser"):
        refusal = tercel("serve", empty_folder, "--port", 0, flag, "unknown").stderr
        names = re.search("choose from (.*)", refusal)[1].split(", ")
        facts["tercel serve"] |= {f"{flag}: takes {name}" for name in names}
    facts["tercel --version"] = {re.sub(r"\d\S*", "VERSION", tercel("--version").stdout.strip())}
    facts["revert names"] = set(re.findall(r"^\S+$", tercel("debug", "reverts").stdout, re.MULTILINE))
    reverted = tercel("--version", env={"TERCEL_DEBUG_REVERT": "logprobs-resent"})
    facts["TERCEL_DEBUG_REVERT"] = {f"is logged: {'logprobs-resent' in reverted.stderr}"}
    return facts


def _observe_command(words, facts):
    """Add what --help says of this command, and of those below it."""
    text = tercel(*words, "--help").stdout
    own = facts[" ".join(["tercel", *words])] = set()
    for index, (heading, _) in enumerate(_entries(text, "Arguments")):
        own.add(f"argument {index}: {heading.split()[0].strip('[].').lower()}")
    groups = set(re.findall(r"^(\w[\w, ]*):$", text, re.MULTILINE)) - {"Arguments", "Commands"}
    listed = [entry for group in groups for entry in _entries(text, group)]
    for heading, description in [*listed, *_hidden_entries(words)]:
        own |= _option_facts(heading, description)
    for name, _ in _entries(text, "Commands"):
        own.add(f"command {name}")
        _observe_command([*words, name], facts)


def _entries(text, section):
    """The two columns of each entry in a section of --help."""
    body = text.partition(f"\n{section}:\n")[2].partition("\n\n")[0]
    for entry in re.split(r"^  (?=\S)", body, flags=re.MULTILINE)[1:]:
        heading, _, description = entry.replace("-\n", "-").partition("  ")
        yield heading.strip(), " ".join(description.split()).replace("- ", "-")


def _hidden_entries(words):
    """What --help would say of the flags that the command accepts without listing them."""
    command = typer.main.get_command(app)
    for word in words:
        command = command.commands[word]
    for option in command.params:
        if option.hidden:
            option.hidden = False
            yield option.get_help_record(typer.Context(command))


def _option_facts(heading, description):
    names = re.findall(r"(?<!\S)--[\w-]+", heading)
    flag = names[0]
    facts = {f"{flag}: also {name}" for name in names[1:]}
    value = heading.rpartition(names[-1])[2].strip()
    facts.add(f"{flag}: takes {'a value' if value else 'no value'}")
    if "|" in value:
        facts |= {f"{flag}: takes {choice}" for choice in value.split("|")}
    default = re.search(r"\[default: ([^;\]]+)", description)
    if default:
        facts.add(f"{flag}: default {default[1]}")
    if "required]" not in description and not default:
        facts.add(f"{flag}: optional")
    return facts


def observe_package(model, empty_folder, serve_facts):
    """`serve_facts` names the flags to try as keywords of `Engine`."""
    facts = {"__all__": {name for name in package.__all__ if hasattr(package, name)}}
    for name in package.__all__:
        value = getattr(package, name)
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [base for base in value.__mro__[1:] if base.__module__ == "builtins" or _is_public(base)]
            facts[name] = {f"subclass of {base.__name__}" for base in bases if base not in (object, BaseException)}
    for name, method in inspect.getmembers(package.Engine, inspect.isfunction):
        if not name.startswith("_") or name in ("__init__", "__enter__", "__exit__"):
            facts[f"Engine.{name}"] = _signature_facts(method)
    facts["Engine keywords"] = _keyword_facts(empty_folder, serve_facts)
    return facts | _engine_replies(model)


def _is_public(value):
    return value.__name__ in package.__all__


def _signature_facts(method):
    facts = {f"is a coroutine: {inspect.iscoroutinefunction(method)}"}
    parameters = list(inspect.signature(method).parameters.values())[1:]
    for index, parameter in enumerate(parameters):
        if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
            facts.add(f"{parameter.name}: at position {index}")
        if parameter.default is not parameter.empty:
            facts.add(f"{parameter.name}: default {parameter.default!r}")
    return facts


def _keyword_facts(empty_folder, serve_facts):
    """With no model in the folder, `Engine` checks its keywords and then fails before it starts anything."""
    keywords = [*_KEYWORDS_THAT_ARE_OFF.items(), ("speculative_algorithm", "ngram"), ("mem_fraction_static", 1)]
    for flag in SGLANG_FLAGS:
        name, _, value = flag.partition("=")
        keywords.append((name, value or True))
    for fact in serve_facts:
        keywords += [(name, None) for name in re.findall(r"--[\w-]+", fact) if name not in ("--model", "--model-path")]
        choice = re.fullmatch(r"(--\S+): takes ([\w-]+)", fact)
        # What follows from a device depends on the machine, and only a server can take a role.
        if choice and choice[1] not in ("--device", "--disaggregation-mode"):
            keywords.append(choice.groups())

    def is_refused(name, value):
        try:
            package.Engine(empty_folder, **{name: value})
        except package.LoadError as error:
            return _REFUSAL.search(str(error)) is not None
        raise AssertionError("an engine started without a model")

    assert is_refused("no_such_flag", None)
    assert is_refused("dtype", "no such value")
    keywords = {(name.removeprefix("--").replace("-", "_"), value) for name, value in keywords}
    return {f"{name}={value!r}" for name, value in keywords if not is_refused(name, value)}


def _engine_replies(model):
    call = {"prompt": requests.TEXT, "sampling_params": requests.GENERATE["sampling_params"]}
    flags = {"device": "cpu", "threads": 1, "max_total_tokens": 1024, "speculative_adaptive": False}

    async def asynchronous_chunks(engine):
        return [chunk async for chunk in await engine.async_generate(**call, stream=True)]

    def is_accepted(engine, options):
        try:
            return bool(engine.generate(**call | options))
        except package.RequestError:
            return False

    with package.Engine(model=model, **flags) as engine:
        fields = [{name: value} for name, value in requests.GENERATE_FIELDS if name != "text"]
        return {
            "generate options": {repr(options) for options in fields if is_accepted(engine, options)},
            "generate()": shape(engine.generate(**call, **requests.ALL_LOGPROBS)),
            "generate(stream=True)": shape(list(engine.generate(**call, stream=True))),
            "async_generate()": shape(asyncio.run(engine.async_generate(**call))),
            "async_generate(stream=True)": shape(asyncio.run(asynchronous_chunks(engine))),
            "get_server_info()": shape(engine.get_server_info()),
            "get_model_info()": shape(engine.get_model_info()),
            "flush_cache()": shape(engine.flush_cache()),
        }
