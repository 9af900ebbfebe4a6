"""`plait batch`, with its engine in this process unless the test kills it."""

import json
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from plait import frontend
from plait.cli import app
from plait.errors import Fatal
from small_models.folders import altered
from small_models.server import PLAIT, wait_for
from small_models.talking import is_greedy, save_talking

HELLO = [{"role": "user", "content": "Hello"}]
FLAGS = ["--dtype", "float32", "--max-total-tokens", "256", "--max-batch-total-tokens", "4096", "--threads", "1"]
FLAGS += ["--temperature", "0", "--extra", '{"return_token_ids": true, "ignore_eos": true}']


@pytest.fixture
def run(folders, tmp_path, monkeypatch):
    start_engine = frontend.start_engine

    def in_process(config, files):
        return start_engine(config.model_copy(update={"in_process": True}), files)

    monkeypatch.setattr(frontend, "start_engine", in_process)
    monkeypatch.setattr("plait.serving.signals.handle_signals", lambda: None)
    monkeypatch.setattr("plait_engine.garbage.settle_memory", lambda: None)

    def run(content, *flags, name="in.jsonl"):
        (tmp_path / name).write_text(content if isinstance(content, str) else lines_of(content))
        command = batch_command(folders, tmp_path / name, tmp_path / "out.jsonl", *flags)
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return results_in(tmp_path / "out.jsonl")

    return run


def batch_command(folders, source, output, *flags):
    model = save_talking(folders.root)
    return [
        "batch",
        "--model-id",
        str(model),
        "-i",
        str(source),
        "-o",
        str(output),
        "--max-tokens",
        "6",
        *FLAGS,
        *flags,
    ]


def lines_of(values):
    return "".join((value if isinstance(value, str) else json.dumps(value)) + "\n" for value in values)


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def is_right(result):
    body = result["response"]["body"]
    [choice] = body["choices"]
    return is_greedy(body.get("prompt_token_ids") or choice["prompt_token_ids"], choice["token_ids"])


def test_each_line_gets_its_answer_or_its_error_in_order(run):
    results = run(
        [
            request("long", prompt="Hello", max_tokens=40),
            '{"custom_id": "cut", "body": {',
            request("chat", "/v1/chat/completions", messages=HELLO, stream=True),
            request("hot", prompt="Hello", temperature=-1),
            request("vectors", "/v1/embeddings", input="Hello"),
            request("other", prompt="Hello", model="gpt-4o"),
            request("last", prompt=[5, 6, 7]),
        ]
    )
    assert [each["custom_id"] for each in results] == ["long", "line-2", "chat", "hot", "vectors", "other", "last"]
    answers = [each for each in results if each["error"] is None]
    assert [each["response"]["body"]["usage"]["completion_tokens"] for each in answers] == [40, 6, 6]
    assert all(map(is_right, answers))
    causes = ["line 2, column", "line 4: temperature", "line 5: the url", "line 6: model"]
    for result, cause in zip([each for each in results if each["error"]], causes, strict=True):
        assert result["error"]["message"].startswith(cause)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("prompts.txt", "Hello\n\nMonday\n"),
        ("alpaca.json", json.dumps([{"instruction": "Hello", "output": "Hi"}, {"instruction": "Monday"}], indent=1)),
    ],
)
def test_prompt_files_are_answered_as_chats(run, name, content):
    results = run(content, name=name)
    assert [each["response"]["body"]["object"] for each in results] == ["chat.completion"] * 2
    assert all(map(is_right, results))


def test_a_result_that_was_cut_short_is_written_again_and_earlier_ones_stay(run, tmp_path):
    requests = [request(str(index), prompt=[5, 6, index]) for index in range(5)]
    whole = run(requests)
    written = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(b"".join(written[:2]) + written[2][:50])
    again = run(requests)
    assert again[:2] == whole[:2]
    assert [each["custom_id"] for each in again] == list("01234")
    assert all(map(is_right, again))
    assert run(requests) == again


def test_the_results_of_another_input_and_other_files_are_never_overwritten(run, tmp_path):
    first = run([request("a", prompt="Hello")])
    with pytest.raises(Fatal, match=r"line 1 of .* answers another input"):
        run([request("a", prompt="Monday")])
    assert results_in(tmp_path / "out.jsonl") == first
    (tmp_path / "out.jsonl").write_text("my notes")
    with pytest.raises(Fatal, match="is no result of"):
        run([request("a", prompt="Hello")])
    assert (tmp_path / "out.jsonl").read_text() == "my notes"


def test_settings_beside_a_plain_prompt_are_those_of_a_body(run):
    brief = [{"role": "system", "content": "Be brief."}, *HELLO]
    *plain, row, body = run(
        [
            {"prompt": "Hello", "system": "Be brief.", "max_tokens": 9, "model": "gpt-4o", "source": "web"},
            {"messages": brief, "max_tokens": 9},
            {"instruction": "Hello", "system": "Be brief.", "n": 1000},
            request("body", "/v1/chat/completions", messages=brief, max_tokens=9),
        ]
    )
    expected = body["response"]["body"]
    for result in plain:
        assert result["response"]["body"]["choices"] == expected["choices"]
    assert row["response"]["body"]["prompt_token_ids"] == expected["prompt_token_ids"]


def test_a_run_goes_on_only_with_the_same_weights_and_template(run, folders, tmp_path):
    model = shutil.copytree(save_talking(folders.root), tmp_path / "model")
    requests = [request(str(index), prompt=[5, 6, index]) for index in range(2)]
    flags = ["--model-id", str(model)]
    first = run(requests[:1], *flags)
    for other in ["--quantize", "int8"], ["--kv-cache-dtype", "int8"], ["--chat-template", "{{ messages }}"]:
        with pytest.raises(Fatal, match="answers another"):
            run(requests, *flags, *other)
    assert run(requests, *flags, "--speculate", "0")[:1] == first

    tuned = altered(model, tmp_path / "tuned", tensors=lambda stored: [each.mul_(1.01) for each in stored.values()])
    shutil.copy(tuned / "model.safetensors", model)
    with pytest.raises(Fatal, match="answers another"):
        run(requests, *flags)


def test_after_a_kill_no_line_is_lost_or_doubled(run, folders, tmp_path):
    requests = [request(str(index), prompt=[5, 6, index], max_tokens=20) for index in range(100)]
    source = tmp_path / "in.jsonl"
    output = tmp_path / "out.jsonl"
    source.write_text(lines_of(requests))
    command = batch_command(folders, source, output, "--max-concurrent-requests", "2")
    with subprocess.Popen([*PLAIT, *command], stderr=sys.stderr) as process:
        wait_for(lambda: process.poll() or (output.exists() and output.read_bytes().count(b"\n") > 3), "results")
        process.send_signal(signal.SIGKILL)
    assert 3 < output.read_bytes().count(b"\n") < 100
    results = run(requests)
    assert [each["custom_id"] for each in results] == [str(index) for index in range(100)]
    assert all(map(is_right, results[::7]))
