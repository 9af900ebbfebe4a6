"""A command line that was written for TGI or vLLM."""

import json
import shutil
import signal
import subprocess

import openai
import pytest

from small_models.literate import save_literate
from small_models.server import PLAIT, serve, wait_for


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--quantize", "exl2"], {}, "--quantize exl2 is not supported"),
        (["--rope-scaling=linear"], {}, "--rope-scaling is not supported"),
        ([], {"WATERMARK_GAMMA": "0.5"}, "WATERMARK_GAMMA is not supported"),
        (["--max-total-token", "5"], {}, "did you mean --max-total-tokens?"),
        (["--usage-stats"], {}, "--usage-stats needs a value"),
        (["--sharded", "false", "--num-shard", "2"], {}, "--sharded is false, but --num-shard is 2"),
        (["--chat-template", "absent.jinja"], {}, "absent.jinja: No such file"),
        (["--api-key", ""], {}, "--api-key is empty"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_by_name(monkeypatch, flags, env, message):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    result = subprocess.run([*PLAIT, "serve", "--model-id", "unused", *flags], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


def test_tgis_flags_are_honoured_or_warned_of_and_sigterm_drains(folders, tmp_path):
    folder = shutil.copytree(save_literate("hybrid", folders.root), tmp_path / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "eos_token_id": 1}')
    (tmp_path / "chat.jinja").write_text("Q: {{ messages[0].content }}", encoding="utf-8-sig")
    flags = ["--model", folder, "--max-input-length", 50, "--max-model-len", 200_000, "--served-model-name", "mine"]
    flags += ["--chat-template", tmp_path / "chat.jinja", "--json-output", "--max-stop-sequences", 1, "-g", 600]
    flags += ["--waiting-served-ratio", "1.2", "--trust-remote-code", "--max-num-seqs", 2]
    with serve(*flags, env={"API_KEY": "none", "MAX_WAITING_TOKENS": "20", "NGROK": "false"}) as server:
        messages = [json.loads(line)["message"] for line in server.log.read_text().splitlines()]
        warned = {message.split()[0] for message in messages if "has no effect" in message}
        assert warned == {"--waiting-served-ratio", "--trust-remote-code", "MAX_WAITING_TOKENS"}
        info = server.http.get("/info").json()
        assert (info["max_input_tokens"], info["max_total_tokens"], info["max_stop_sequences"]) == (50, 200_000, 1)
        chat = {"messages": [{"role": "user", "content": "a"}]}
        assert server.http.post("/chat_tokenize", json=chat).status_code == 401
        reply = server.http.post("/chat_tokenize", json=chat, headers={"Authorization": "Bearer none"})
        assert reply.json()["templated_text"] == "Q: a"
        reply = server.client.completions.create(model="mine", prompt="The", n=3, temperature=0)  # more than the slots
        assert (reply.model, reply.usage.completion_tokens) == ("mine", 9)
        assert "tgi_request_success 1.0" in server.http.get("/metrics").text

        refused = subprocess.run([*PLAIT, "chat", server.url, "--api-key", "x"], input=b"Hi", capture_output=True)
        assert (refused.returncode, b"check --api-key" in refused.stderr) == (1, True)

        with server.complete("The", 199_000, stream=True) as endless:
            finite = server.complete("The", 1000, stream=True)
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.http.get("/health").status_code == 503, "the drain")
            with pytest.raises(openai.InternalServerError, match="shutting down"):
                server.complete("The", 1)
            assert list(finite)[-1].choices[0].finish_reason == "length"
            assert next(endless) and server.process.poll() is None
        assert server.process.wait(30) == 0
