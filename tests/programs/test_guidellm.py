"""guidellm drives the server as a load generator."""

import json
from itertools import chain


def test_every_request_succeeds_with_the_asked_length(server, model_folder, run_program, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--tokenizer": f"kind=huggingface_auto,model={model_folder}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=12",
        "--profile": "kind=concurrent,streams=4",
        "--constraint": "kind=max_requests,count=12",
        "--output": f"kind=json,path={tmp_path / 'report.json'}",
    }
    run_program("guidellm", "run", *chain.from_iterable(options.items()), "--disable-progress")
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (len(requests["successful"]), requests["errored"], requests["incomplete"]) == (12, [], [])
    for request in requests["successful"]:
        assert request["output_tokens"] == 12
        assert request["output"]
        assert request["time_to_first_token_ms"] > 0
