"""What `plait serve` makes of a command line that was written for vLLM. Nothing is started."""

import contextlib
import os
import shlex
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import pytest
import typer
from huggingface_hub import constants

from plait import model_files
from plait.cli import app, serve_command
from plait.cli.vllm.syntax import read_words
from plait.errors import Fatal
from plait.serving import http_server, server
from plait_engine.config import EngineConfig, ModelFiles

COMMAND = typer.main.get_command(app)
# Every flag of vLLM 0.36's `vllm serve`, as its source declares them, by the number of values.
VLLM_FLAGS = {
    arity: flags
    for arity, *flags in map(str.split, Path(__file__).with_name("vllm_flags.txt").read_text().strip().split("\n\n"))
}


@pytest.fixture
def start(monkeypatch, tmp_path, caplog):
    """Gives what the server would be started with."""
    started = SimpleNamespace()
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3, "top_k": 5}')
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(constants, "HF_HUB_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setattr(model_files, "fetch_files", lambda config, weights: ModelFiles(tmp_path))
    monkeypatch.setattr(http_server, "bind", lambda host, port, seconds: contextlib.nullcontext((host, port)))
    monkeypatch.setattr(server, "Server", lambda config, files, remote, api, seconds: dict(config=config, api=api))
    monkeypatch.setattr(server, "run", lambda parts, address: vars(started).update(parts, address=address))

    def run(line, **variables):
        caplog.clear()
        os.environ.update(variables)
        COMMAND.main(["serve", *shlex.split(line)], "plait", standalone_mode=False)
        started.warned = {message.split(" has no effect")[0] for message in caplog.messages}
        return SimpleNamespace(**vars(started))

    return run


def changes(config):
    defaults = {name: field.default for name, field in EngineConfig.model_fields.items()} | {"num_shard": 1}
    return {name: value for name, value in config if value != defaults[name]}


def test_every_flag_of_vllm_is_known_and_takes_as_many_values(start, monkeypatch):
    vocabularies = []
    monkeypatch.setattr(serve_command, "read_words", lambda *given: vocabularies.append(given[1]) or read_words(*given))
    start("m")
    values = {"none": [], "one": ["1"], "many": ["1", "2"]}
    for arity, flags in VLLM_FLAGS.items():
        for flag in flags:
            after = [] if arity == "many" else ["model"]
            line = read_words([flag, *values[arity], *after], vocabularies[0])
            assert (len(line.flags), line.others) == (1, after), flag


def test_the_defaults_stay(start):
    started = start("org/model")
    assert changes(started.config) == {"model_id": "org/model"}
    assert (started.address, started.api.api_key, started.warned) == (("127.0.0.1", 3000), None, set())


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m -tp 2 -pp=3", dict(num_shard=2, pipeline_stages=3)),
        ("--tensor_parallel_size=2 m", dict(num_shard=2)),
        ("--model m m", {}),
        ("m --dtype half", dict(dtype="float16")),
        ("m --dtype=float -q fp8", dict(dtype="float32", quantize="fp8")),
        (
            "m --max-model-len 8k --max-num-batched-tokens 2K",
            dict(max_total_tokens=8000, max_batch_prefill_tokens=2048),
        ),
        ("m --max-model-len 25.6k", dict(max_total_tokens=25_600)),
        ("m --max-model-len -1 --quantization None --mamba-cache-dtype auto --no-enforce-eager", {}),
        ("m --max-model-len 5 --max-total-tokens 1M", dict(max_total_tokens=2**20)),
        ("m --enforce-eager --no-async-scheduling", dict(cuda_graphs="0", run_ahead=False)),
        ("m --disable-prefix-caching", dict(prefix_caching=False)),
        ("m --no-enable_prefix_caching", dict(prefix_caching=False)),
        ("m --download-dir /a_b/c.d", dict(huggingface_hub_cache=Path("/a_b/c.d"))),
        ("m --tokenizer other --tokenizer-revision v1", dict(tokenizer_id="other", tokenizer_revision="v1")),
        ("m --mamba-ssm-cache-dtype float16 --mamba-cache-dtype bfloat16", dict(state_dtype="float16")),
        ("m --load-format dummy", dict(random_weights=True)),
        ("m -dp 1 --runner generate --hf-overrides {} --no-enable-ssl-refresh --load-format auto", {}),
        ("m --enable-lora --lora-modules a=/x b=org/y --max-loras 2", dict(lora_adapters="a=/x,b=org/y", max_loras=2)),
        (
            """m --lora-adapters a=/x --lora-modules '{"name": "b", "path": "/y", "base_model_name": "m"}'""",
            dict(lora_adapters="a=/x,b=/y"),
        ),
        (
            """m --speculative-config '{"method": "eagle3", "model": "org/d", "num_speculative_tokens": 3}'""",
            dict(draft_model_id="org/d", speculate=3),
        ),
        (
            "m -sc.model org/d --speculative_config.revision=v1 --spec-tokens 2",
            dict(draft_model_id="org/d@v1", speculate=2),
        ),
        ("""m -sc '{"num_speculative_tokens": "3"}'""", dict(speculate=3)),
        ("m --speculative-config.method ngram", dict(draft_model_id="none")),
        ("m --speculative-config.method qwen3_next_mtp --speculative-config.model m", {}),
    ],
)
def test_a_flag_with_a_meaning_is_honoured_without_a_warning(start, line, settings):
    started = start(line)
    assert (changes(started.config), started.warned) == ({"model_id": "m", **settings}, set())


def test_the_flags_of_the_api_are_honoured(start):
    started = start(
        "m --served-model-name a b --served-model-name=c --api-key -one two --seed 0 --max-logprobs 7 -p8080 "
        """--allowed-origins '["http://a.test", "http://b.test"]' """
        "--default-chat-template-kwargs.enable_thinking false --disable-fastapi-docs --hf-token hf_x"
    )
    api = started.api
    assert (api.names, api.api_key, api.extra_api_keys) == (("a", "b", "c"), "-one", ("two",))
    assert (api.seed, api.max_top_n_tokens, api.docs, started.address[1]) == (0, 7, False, 8080)
    assert (api.cors_origins, api.template_variables) == (
        ("http://a.test", "http://b.test"),
        {"enable_thinking": False},
    )
    assert os.environ["HF_TOKEN"] == "hf_x"
    assert "*" not in start("m --allowed-origins []").api.cors_origins


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--generation-config auto", (0.3, 5)),
        ("--generation-config vllm", (1, 0)),
        ("--generation-config other", (0.9, 0)),
        ("--override-generation-config.temperature 0", (0, 5)),
        ("""--generation-config vllm --override-generation-config '{"top_k": 2}'""", (1, 2)),
    ],
)
def test_the_generation_config_gives_the_sampling_defaults(start, flags, expected):
    Path("other").mkdir()
    Path("other/generation_config.json").write_text('{"temperature": 0.9}')
    defaults = start(f"m {flags}").api.defaults
    assert (defaults.temperature, defaults.top_k) == expected


def test_each_flag_without_a_meaning_gets_a_warning(start):
    started = start(
        "m --enable-chunked-prefill --disable-log-requests --swap-space 4 --cudagraph-capture-sizes 1 2 4 -O3 "
        "-cc.custom_ops+ a,b --limit-mm-per-prompt.image 0 --trust_remote_code --tool-call-parser hermes "
        "-sc.method draft_model -sc.model small -sc.prompt_lookup_max 4 --spec-tokens 20"
    )
    assert changes(started.config) == {"model_id": "m", "speculate": 16}
    assert started.warned == {
        *["--enable-chunked-prefill", "--disable-log-requests", "--swap-space", "--cudagraph-capture-sizes"],
        *["-O", "-cc", "--limit-mm-per-prompt", "--trust-remote-code"],
        *["--tool-call-parser", "--speculative-config.method", "--speculative-config.prompt_lookup_max"],
        "num_speculative_tokens above 16",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ssl-certfile a.pem", "--ssl-certfile is not supported; Plait serves plain HTTP"),
        ("--middleware auth.Check", "--middleware is not supported"),
        ("--grpc", "--grpc is not supported"),
        ("-dp 2", "-dp is not supported with other than 1"),
        ("--hf-overrides.rope_theta 5", "--hf-overrides is not supported"),
        ("--structured-outputs-config.disable_any_whitespace true", "disable_any_whitespace is not supported"),
        ("--override-generation-config.presence_penalty 1.5", "presence_penalty in --override"),
        ("--override-generation-config.top_p 2", "top_p"),
        ("--generation-config absent", "a folder that holds generation_config.json"),
        ("--default-chat-template-kwargs.messages []", "cannot set messages"),
        ("--enforce-eagre", "did you mean --enforce-eager?"),
        ("--no-such-thing=secret", "there is no flag --no-such-thing;"),
        ("-xp 2", "there is no flag -xp"),
        ("other", "unexpected argument other"),
        ("--model other", "unexpected argument m"),
        ("--api-key --port 80", "--api-key needs a value"),
        ("--api-key secret ''", "--api-key is empty"),
        ("--extra-api-key secret", "needs --api-key"),
        ("--enforce-eager=false", "--enforce-eager takes no value"),
        ("--speculative-config {method:ngram}", "--speculative-config is not valid JSON"),
        ("--spec-tokens many", "which is no count"),
        ("--lora-modules /x", "write NAME=PATH"),
        ("--lora-modules a=/x,b=/y", "cannot hold a comma"),
        ("--allowed-origins http://a.test", "must be a JSON list"),
        ("--config absent.yaml", "absent.yaml: No such file"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(start, flags, message):
    with pytest.raises(Fatal) as refusal:
        start(f"m {flags}")
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_a_model_after_a_flag_of_several_values_is_not_taken_for_one_of_them(start):
    with pytest.raises(Fatal, match="name the model first"):
        start("--served-model-name a org/model")
    with pytest.raises(Fatal, match="name the model first"):
        start("--api-key secret org/model", MODEL_ID="org/other")
    assert start("--served-model-name a b", MODEL_ID="org/other").api.names == ("a", "b")


CONFIG = """\
# é
model: from/file
port: 6379
max_model_len: 8K
dtype: half
revision:
served-model-name: [a, b]
enforce-eager: true
enable-prefix-caching: false
trust-remote-code: false
allowed-origins: ["http://a.test"]
lora-modules:
  - a=/x
  - {name: b, path: /y}
speculative-config:
  method: ngram
  num_speculative_tokens: 3
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_yields_to_the_command_line_and_wins_over_variables(start, encoding):
    Path("c.yaml").write_text(CONFIG, encoding, newline="\r\n")
    started = start("--config c.yaml", PORT="1")
    assert changes(started.config) == dict(
        model_id="from/file",
        max_total_tokens=8192,
        dtype="float16",
        cuda_graphs="0",
        prefix_caching=False,
        lora_adapters="a=/x,b=/y",
        draft_model_id="none",
        speculate=3,
    )
    assert (started.address[1], started.api.names, started.api.cors_origins) == (6379, ("a", "b"), ("http://a.test",))
    started = start("m --served-model-name c --no-enforce-eager --config=c.yaml --max-total-tokens 9")
    config = started.config
    assert (config.model_id, started.api.names, config.cuda_graphs, config.max_total_tokens) == ("m", ("c",), None, 9)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ssl-keyfile: a.pem", "--ssl-keyfile is not supported"),
        ("max-model-length: 5", "did you mean --max-model-len?"),
        ("- port", "must hold flags and their values"),
        ("api-key: 'secret", "is not valid YAML"),
        ("enforce-eager: maybe", "must be true or false"),
        ("api-key:", "--api-key is empty"),
        ("api-key: []", "--api-key is empty"),
    ],
)
def test_a_bad_config_file_is_refused(start, text, message):
    Path("c.yaml").write_text(text)
    with pytest.raises(Fatal) as refusal:
        start("m --config c.yaml")
    assert message in str(refusal.value)
    assert "secret" not in str(refusal.value)


def test_a_switch_that_is_turned_off_wins_over_its_variable(start):
    Path("c.yaml").write_text("allow-control-tokens: false")
    started = start("m", VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", ALLOW_CONTROL_TOKENS="true")
    assert started.config.allow_runtime_lora_updating and started.api.allow_control_tokens
    started = start("m --no-allow-runtime-lora-updating --config c.yaml")
    assert not started.config.allow_runtime_lora_updating and not started.api.allow_control_tokens


def test_a_name_in_a_config_file_stays_as_written_where_yaml_sees_a_number(start):
    Path("c.yaml").write_text(
        "revision: 1.10\napi-key: 0123\nserved-model-name: [3.10, 1_0]\noverride-generation-config: {top_p: 0.50}"
    )
    started = start("m --config c.yaml")
    assert (started.config.revision, started.api.api_key, started.api.names) == ("1.10", "0123", ("3.10", "1_0"))
    assert started.api.defaults.top_p == 0.5


def test_a_config_file_may_list_keys_while_a_variable_names_the_model(start):
    Path("c.yaml").write_text("api-key: [old, new]")
    api = start("--config c.yaml", MODEL_ID="org/model").api
    assert (api.api_key, api.extra_api_keys) == ("old", ("new",))


def test_vllms_variable_gives_the_key_unless_another_is_given(start):
    started = start("m", VLLM_API_KEY="moved", API_KEY="")
    assert (started.api.api_key, started.warned) == ("moved", set())
    for started in start("m --api-key own"), start("m", API_KEY="own"):
        assert (started.api.api_key, started.warned) == ("own", {"VLLM_API_KEY"})


def test_other_variables_get_a_warning_without_their_values_unless_kubernetes_set_them(start, caplog):
    assert start("m", VLLM_PORT="secret", VLLM_USE_V1="secret").warned == {"VLLM_PORT", "VLLM_USE_V1"}
    assert "secret" not in caplog.text
    endings = "SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP", "PORT", "PORT_8000_TCP", "PORT_8000_TCP_ADDR"
    links = {f"{service}_{each}": "tcp://10.0.0.1:8000" for service in ("VLLM", "VLLM_SERVER") for each in endings}
    started = start("m", **links, VLLM_SERVER_DEV_MODE="1")
    assert (started.warned, started.address[1]) == ({"VLLM_USE_V1", "VLLM_SERVER_DEV_MODE"}, 3000)


def test_the_version_is_printed(capsys):
    COMMAND.main(["--version"], "plait", standalone_mode=False)
    assert capsys.readouterr().out == f"plait {version('plait')}\n"
