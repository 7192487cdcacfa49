from tercel.bench.client import Timing
from tercel.bench.load import fixed_sample
from tercel.bench.report import Spread, by_category, summarize, text_report
from tercel.text.prompt_file import PromptRecord


def timing(category, started, first, ended, tokens):
    return Timing(category, started, first_text=first, last_text=ended, ended=ended, output_tokens=tokens)


TIMINGS = [
    timing("a", 10, 11, 13, tokens=21),
    timing("a", 12, 15, 16, tokens=41),  # overlaps the first
    timing("b", 100, 102, 102, tokens=18),  # after another server's turn, and in one chunk
    Timing("b\x1b[2J", 200, ended=202, output_tokens=5, error="HTTP 503"),
]


def test_figures():
    total = summarize(TIMINGS)
    assert (total.requests, total.errors, total.output_tokens) == (4, {"HTTP 503": 1}, 80)
    assert total.first_token_seconds == Spread(1.2, 2.0, 2.8)
    assert (total.decode_speed, total.decode_speed_spread) == (60 / 3, Spread(13, 25, 37))
    assert total.throughput == 80 / (6 + 2 + 2)
    assert by_category(TIMINGS)["b"].decode_speed is None


def test_the_table_shows_errors_and_no_control_characters():
    text = "\n".join(text_report({"one": TIMINGS, "two": TIMINGS[:1]}))
    assert "1 failed: HTTP 503" in text
    assert "Against one: decode 0.50x" in text
    assert "\x1b" not in text


def test_the_sample_is_spread_through_each_category():
    prompts = [PromptRecord(prompt=str(index), category="small" if index == 10 else "large") for index in range(11)]
    assert [prompt.prompt for prompt in fixed_sample(prompts, 2)] == ["2", "7", "10"]
