"""What a router takes from its workers' reports, with scripted workers."""

import sys
from unittest import mock

from prometheus_client.parser import text_string_to_metric_families

from tests.release.installed import install
from tests.support.fleet import route
from tests.support.scripted import route_scripted, serve_scripted
from tests.support.server import wait_for

FLAGS = ("tool_call_parser", "reasoning_parser")
LIKE_GRANITE = "{# <|tool_call|> </think> </response> #}{% for m in messages %}{{ m.content }}{% endfor %}"


def parsers(server):
    report = server.http.get("/model_info").json()
    return [report[flag] for flag in FLAGS]


def test_a_released_router_serves_a_worker_whose_formats_it_lacks(release, tmp_path):
    python = install(release, tmp_path)
    with (
        serve_scripted(chat_template=LIKE_GRANITE, **dict.fromkeys(FLAGS)) as worker,
        mock.patch.object(sys, "executable", python),
        route([worker.url], wait=False) as released,
        route_scripted(worker) as today,
    ):
        wait_for(lambda: "Ready at" in released.log() or released.process.poll(), "the released router")
        assert released.process.poll() is None, released.log()
        assert parsers(released) == [None, "qwen3"]
        assert parsers(today) == parsers(worker) == ["granite", "granite"]


def test_a_router_adopts_a_named_parser_and_sums_its_workers_output():
    def output_tokens():
        families = text_string_to_metric_families(router.http.get("/metrics").text)
        return [each.value for family in families for each in family.samples if "generation_tokens_total" in each.name]

    with serve_scripted(tool_call_parser="glm47") as worker:
        worker.engine.tracker.load.generated_tokens = 7  # for its other clients
        with route_scripted(worker) as router:
            assert parsers(router) == ["glm47", "qwen3"]
            assert output_tokens() == [7]
