"""Real starts with vLLM's command lines."""

import json
import os
import shlex
import subprocess
from importlib.metadata import version

import pytest

from small_models.hub import running_hub
from small_models.literate import TEMPLATE, tokenizer
from small_models.server import PLAIT, serve

# From docs/deployment/docker.md and k8s.md of vLLM, and the pages of installation that the first includes.
GUIDES = [
    ("{model}", {}),
    ("--model {model}", {}),
    ("{model} --dtype=bfloat16", {"VLLM_CPU_KVCACHE_SPACE": "40"}),
    ("{model} --trust-remote-code --enable-chunked-prefill --max-num-batched-tokens 1024", {}),
    ("{model} --port 0 --trust-remote-code --enable-chunked-prefill --max_num_batched_tokens 1024", {}),
]


def with_tokenizer(folder):
    folder.mkdir(exist_ok=True)
    tokenizer().save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ mood }} " + TEMPLATE}))
    return folder


def files_in(folder, prefix=""):
    return {prefix + path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(("line", "variables"), GUIDES)
def test_the_lines_of_vllms_guides_start(folders, line, variables):
    model = str(folders.target("hybrid"))
    with serve(*shlex.split(line.format(model=model)), env=variables) as server:
        assert server.status("/health") == 200
        assert server.complete([5, 6], 7, model=model).usage.completion_tokens == 7


@pytest.mark.slow
def test_after_a_download_the_same_line_starts_without_the_hub(folders, tmp_path):
    flags = shlex.split(
        f"org/base --revision v1 --download-dir {tmp_path}/cache --tokenizer org/words --served-model-name a b "
        "--dtype half --max-model-len 1k --enforce-eager --enable-chunked-prefill --seed 1 --generation-config vllm "
        "--enable-lora --lora-modules tuned=org/library/some --default-chat-template-kwargs.mood calm "
        """--speculative-config '{"method": "eagle", "model": "org/draft", "num_speculative_tokens": 2}'"""
    )
    with running_hub() as hub:
        hub.add("org/base", files_in(folders.target("hybrid")), "v1")
        hub.add("org/draft", files_in(folders.draft("hybrid", "eagle")))
        hub.add("org/library", files_in(folders.adapter("hybrid", "some"), "some/"))
        hub.add("org/words", files_in(with_tokenizer(tmp_path / "words")))
        variables = {"HF_ENDPOINT": hub.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "none"}
        result = subprocess.run(
            [*PLAIT, "download", *flags], env=os.environ | variables, capture_output=True, text=True
        )
    assert result.returncode == 0, result.stderr
    assert [os.path.isdir(folder) for folder in result.stdout.splitlines()] == [True] * 4

    with serve(*flags, env=variables | {"HF_HUB_OFFLINE": "1", "VLLM_API_KEY": "none"}) as server:
        assert "eagle" in server.log.read_text().lower(), server.log.read_text()
        assert server.http.get("/version").json() == {"version": version("plait")}
        cards = {card.id: card.max_model_len for card in server.client.models.list()}
        assert cards == {"a": 1000, "b": 1000, "tuned": 1000}
        assert [server.complete([5, 6], 2, model=name).model for name in cards] == list(cards)
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        assert server.http.post("/chat_tokenize", json=chat).status_code == 401
        reply = server.http.post("/chat_tokenize", json=chat, headers={"Authorization": "Bearer none"})
        assert reply.json()["templated_text"] == "calm user: Hi<end>assistant:"
