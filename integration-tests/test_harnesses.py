"""lm-eval and guidellm against granite-4.0-350m on two shards. `make test-harnesses` installs them and runs this."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from small_models.server import serve

GRANITE = "ibm-granite/granite-4.0-350m"
QUESTIONS = [
    {"text": "The capital of France is", "choices": ["Paris", "Rome", "a small town in Norway"], "label": 0},
    {"text": "Two plus two equals", "choices": ["five", "four", "twenty-two"], "label": 1},
    {"text": "Crème brûlée is a", "choices": ["dessert 🍮", "kind of tractor", "東京"], "label": 0},
    {"text": "one two three one two three one", "choices": ["two three", "three two", "."], "label": 0},
]

pytestmark = pytest.mark.skipif("HARNESS_BIN" not in os.environ, reason="run `make test-harnesses`")


@pytest.fixture(scope="module")
def server():
    with serve("--model-id", GRANITE, "--num-shard", 2) as server:
        yield server


def run(program, *arguments, folder):
    environment = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets"), "HF_DATASETS_OFFLINE": "1"}
    environment["GUIDELLM__MP_POLL_INTERVAL"] = "3"  # a poll that ends as the last result arrives loses that result
    subprocess.run([Path(os.environ["HARNESS_BIN"]) / program, *arguments], check=True, cwd=folder, env=environment)


def test_lm_eval_gets_the_log_likelihoods_of_its_transformers_back_end(server, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = dict(
        task="local", dataset_path="json", dataset_kwargs={"data_files": {"test": "questions.jsonl"}},
        test_split="test", output_type="multiple_choice", doc_to_text="text", doc_to_choice="choices",
        doc_to_target="label", metric_list=[{"metric": "acc"}],
    )  # fmt: skip
    (tmp_path / "local.yaml").write_text(json.dumps(task))

    def scores(name, model, arguments):
        flags = ["--tasks", "local", "--include_path", ".", "--batch_size", "4", "--device", "cpu", "--log_samples"]
        run("lm_eval", "--model", model, "--model_args", arguments, "--output_path", name, *flags, folder=tmp_path)
        [samples] = (tmp_path / name).rglob("samples_*.jsonl")
        pairs = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
        return [float(logprob) for logprob, _ in pairs], [str(greedy) for _, greedy in pairs]

    want, greedy = scores("transformers", "hf", f"pretrained={GRANITE},dtype=float32")
    assert len(want) == 12 and set(greedy) == {"True", "False"}
    for tokenizer in "huggingface", "remote":
        arguments = f"model={GRANITE},base_url={server.url}/v1/completions,tokenizer_backend={tokenizer}"
        assert scores(tokenizer, "local-completions", arguments) == (pytest.approx(want, abs=2e-3), greedy)


def test_guidellm_finishes_a_run(server, tmp_path):
    options = {
        "--backend": f"kind=openai_http,target={server.url}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=6",
        "--data": "kind=synthetic_text,prompt_tokens=24,output_tokens=8",
        "--output": "kind=json,path=report.json",
    }
    run("guidellm", "run", "--disable-console", *(word for pair in options.items() for word in pair), folder=tmp_path)
    requests = json.loads((tmp_path / "report.json").read_text())["benchmarks"][0]["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [8] * 6
    assert not requests["errored"] + requests["incomplete"]
