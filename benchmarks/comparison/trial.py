"""What every row is made of: the servers' commands, the prompts, and timed runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tercel.bench.client import Endpoint, Query, Timing
from tercel.bench.load import as_query, evenly_spaced, fixed_sample, run_load
from tercel.bench.machine import ReadRate
from tercel.bench.report import by_category, summarize
from tercel.core.errors import TercelError
from tercel.text.chat_template import ChatTemplate
from tercel.text.prompt_file import PromptRecord
from tercel.text.tokenizer import Tokenizer

from .peers import REQUEST_FIELDS, Setting
from .servers import all_running, check_quiet, tercel_command
from .setup import Setup, model_folder

DRAFTED = "Tercel with the draft"
PLAIN = "Tercel plain"
DRAFT_FORMAT = "int8"  # Tercel's default
SHORT_PROMPT = 128  # tokens

Timings = dict[str, list[Timing]]
Commands = dict[str, list[str]]
Speed = Callable[[Sequence[Timing]], float]


@dataclass(slots=True)
class Load:
    """The queries that each server gets, how many run at once, and how often."""

    queries: Sequence[Query]
    concurrency: int = 1
    repeats: int = 1


@dataclass(slots=True)
class Trial:
    """One row in one weight format."""

    setup: Setup
    fmt: str
    model: str
    draft: str
    prompts: list[PromptRecord]
    per_category: int
    max_tokens: int
    repeats: int
    settings: Sequence[Setting]
    read_rate: ReadRate
    measurements: dict[str, Any] = field(default_factory=dict)

    def ours(self) -> Commands:
        """Return Tercel's commands by name, with the draft and without."""
        drafts = {DRAFTED: self.draft, PLAIN: None}
        return {name: tercel_command(self.setup, self.model, self.fmt, draft) for name, draft in drafts.items()}

    def peers(self, slots: int, context: int, speculating: bool = False) -> Commands:
        """Return the peers' commands by name: one for each setting that speculates, or for each that does not."""
        setup = self.setup
        model = setup.gguf(self.model, self.fmt)
        draft = str(setup.gguf(self.draft, DRAFT_FORMAT)) if speculating else ""
        return {
            setting.name: setting.command(
                setup.server(setting.peer), model, setup.backend.threads, slots, context, draft
            )
            for setting in self.settings
            if setting.speculates == speculating
        }

    def fastest(self, peers: Commands, heat: Load, speed: Speed) -> Commands:
        """Run a short load on each of these peers, and return the one that was fastest."""
        timings = self.measure_servers(peers, {"heats": heat})["heats"]
        winner = max(timings, key=lambda name: speed(timings[name]))
        return {winner: peers[winner]}

    def queries(self, prompts: Sequence[PromptRecord]) -> list[Query]:
        return [as_query(prompt, max_tokens=self.max_tokens, temperature=0) for prompt in prompts]

    def chosen_prompts(self) -> list[PromptRecord]:
        return fixed_sample(self.prompts, self.per_category)

    def short_prompts(self, count: int) -> list[PromptRecord]:
        """Choose short prompts for the rows about decoding, which long prompts would turn into rows about prefill."""
        spread = fixed_sample(self.prompts, count)
        lengths = map(len, self.token_ids(spread))
        short = [prompt for prompt, length in zip(spread, lengths, strict=True) if length <= SHORT_PROMPT]
        if len(short) < count:
            raise TercelError(f"this row needs {count} prompts of at most {SHORT_PROMPT} tokens")
        return evenly_spaced(short, count)

    def token_ids(self, prompts: Sequence[PromptRecord]) -> list[list[int]]:
        folder = model_folder(self.model)
        tokenizer = Tokenizer(folder)
        template = ChatTemplate(folder)
        texts = [prompt.prompt or template.render(prompt.messages or []) for prompt in prompts]
        return [tokenizer.encode(text, add_special_tokens=False) for text in texts]

    def long_text(self, length: int) -> list[int]:
        """Join the longest prompts into `length` tokens."""
        ids = [token for part in sorted(self.token_ids(self.prompts), key=len, reverse=True) for token in part]
        if len(ids) < length:
            raise TercelError(f"this row needs {length} tokens of prompts")
        return ids[:length]

    def measure(self, label: str, endpoints: Sequence[Endpoint], load: Load) -> Timings:
        """Run the load and record the result. Raise if the servers did not all do the same work."""
        timings: Timings = {endpoint.name: [] for endpoint in endpoints}
        for repeat in range(load.repeats):
            order = endpoints[::-1] if repeat % 2 else endpoints
            for name, own in run_load(order, load.queries, load.concurrency, on_round=self.read_rate.sample).items():
                timings[name] += own
        for name, own in timings.items():
            total = summarize(own)
            if total.errors or total.cached_tokens:
                raise TercelError(f"{name} had the errors {total.errors}, and {total.cached_tokens} cached tokens")
            if [one.prompt_tokens for one in own] != [one.prompt_tokens for one in timings[endpoints[0].name]]:
                raise TercelError(f"{name} and {endpoints[0].name} tokenise the prompts differently")
            speeds = {category: summary.decode_speed for category, summary in by_category(own).items()}
            self.measurements.setdefault(label, {})[name] = asdict(total) | {"decode_speed_by_category": speeds}
        return timings

    def measure_servers(self, commands: Mapping[str, Sequence[str]], loads: Mapping[str, Load]) -> dict[str, Timings]:
        """Start the servers, and measure them under each load."""
        with all_running(commands) as servers:
            endpoints = [
                Endpoint(name, server.url, {} if name in (DRAFTED, PLAIN) else REQUEST_FIELDS)
                for name, server in servers.items()
            ]
            timings = {label: self.measure(label, endpoints, load) for label, load in loads.items()}
            check_quiet(servers)
            self.measurements["peak_bytes"] = {name: server.peak_bytes() for name, server in servers.items()}
        return timings
