"""lm-eval scores a multiple-choice task through our server, and through transformers."""

import json

import pytest

from tests.server.client import together

QUESTIONS = [
    ("What is the capital of France?", ["Paris", "Berlin", "a small town in Peru"]),
    ("Which animal barks?", ["A dog", "A goldfish", "An owl"]),
    ("What is 17 times 23?", ["391", "381", "40"]),
    ("Which planet is the largest?", ["Jupiter", "Mars", "Mercury"]),
    ("How do you say coffee in French?", ["café", "コーヒー", "tea ☕"]),
    ("What do bees make?", ["Honey", "Steel", "Cheese and wine"]),
]


def test_scores_equal_those_of_transformers(server, model_folder, run_program, tmp_path):
    data = tmp_path / "quiz.jsonl"
    data.write_text("\n".join(json.dumps({"question": text, "choices": choices}) for text, choices in QUESTIONS))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def evaluate(backend, options):
        out = tmp_path / backend
        arguments = ["--model", backend, "--model_args", options, "--device", "cpu", "--batch_size", 4]
        run_program(
            "lm_eval", *arguments, "--tasks", "quiz", "--include_path", tmp_path, "--log_samples", "--output_path", out
        )
        scores = json.loads(next(out.rglob("results*.json")).read_text())["results"]["quiz"]
        samples = map(json.loads, next(out.rglob("samples*.jsonl")).read_text(encoding="utf-8").splitlines())
        answers = [answer for sample in samples for answer in sample["filtered_resps"]]
        return scores, [float(logprob) for logprob, _ in answers], [greedy for _, greedy in answers]

    served = f"base_url={server.url}/v1/completions,model=any,tokenizer={model_folder},tokenizer_backend=huggingface"
    (scores, logprobs, greedy), (expected_scores, expected_logprobs, expected_greedy) = together(
        lambda: evaluate("local-completions", served),
        lambda: evaluate("hf", f"pretrained={model_folder},dtype=float32"),
    )

    assert len(logprobs) == 3 * len(QUESTIONS)
    assert logprobs == pytest.approx(expected_logprobs, rel=0.01, abs=0.1)  # bf16 against float32
    assert (scores, greedy) == (expected_scores, expected_greedy)
