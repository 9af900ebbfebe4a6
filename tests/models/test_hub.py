"""What is fetched from a hub, and what the user is told when that fails."""

import json
import time
from pathlib import Path

import pytest
import typer
from huggingface_hub import constants

from plait.cli import app
from plait.errors import Fatal
from plait.hub import fetch_adapters, fetch_models
from small_models.adapters import adapted_greedy
from small_models.server import serve_in_process, token_ids
from small_models.targets import NEW_TOKENS, PROMPTS

MODEL = {"config.json": dict(model_type="llama"), "tokenizer.json": b"tokens", "model.safetensors": b"weights"}
ADAPTER = {"adapter_config.json": dict(base_model_name_or_path="org/base"), "adapter_model.safetensors": b"factors"}
GGUF = {"model-Q4_K_M.gguf": b"GGUF"}


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def fetch(model_id, revision=None):
    return fetch_models(str(model_id), revision, None, False, False)[0]


def names_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def write(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return folder


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        ({"weights.safetensors": b"a"}, {"adapter_model.safetensors": b"b", "old/model.safetensors": b"c"}),
        ({"part[1].safetensors": b"a", "part[2].safetensors": b"b"}, {"pytorch_model.bin": b"c"}),
        (
            {"model.safetensors.index.json": {"weight_map": {"x": "a.safetensors"}}, "a.safetensors": b"a"},
            {"consolidated.safetensors": b"b", "model-unlisted.safetensors": b"c"},
        ),
    ],
)
def test_weight_files_are_downloaded_under_any_names(hub, needed, others):
    needed = needed | {"config.json": MODEL["config.json"], "additional_chat_templates/rag.jinja": b"rag"}
    hub.add("org/base", needed | others)
    assert names_in(fetch("org/base")) == set(needed)


@pytest.mark.parametrize(
    ("draft_id", "weights"),
    [("org/draft", b"new"), ("org/draft@refs/pr/1", b"old"), ("org/draft/epoch-1@refs/pr/1", b"oldest")],
)
def test_a_draft_may_name_a_revision_and_a_subfolder(hub, draft_id, weights):
    hub.add("org/base", MODEL)
    hub.add("org/draft", MODEL | {"model.safetensors": b"new"})
    earlier = {"model.safetensors": b"old", "epoch-1/model.safetensors": b"oldest", "epoch-1/config.json": {}}
    hub.add("org/draft", MODEL | earlier, "refs/pr/1")
    _, draft = fetch_models("org/base", None, draft_id, True, False)
    assert (draft / "model.safetensors").read_bytes() == weights


def test_a_folder_may_have_an_at_sign_in_its_name(tmp_path):
    folder = write(tmp_path / "step@5", MODEL | ADAPTER)
    assert fetch_models(str(folder), None, str(folder), True, False) == (folder, folder)
    assert fetch_adapters(f"a={folder}", "org/base") == (("a", folder),)


def test_a_running_server_loads_an_adapter_from_the_hub(hub, folders):
    files = folders.adapter("granite", "some").glob("adapter_*")
    hub.add("org/library", {f"cite/{path.name}": path.read_bytes() for path in files}, revision="v1")
    with serve_in_process(folders.target("granite"), allow_runtime_lora_updating=True, max_batch_size=1) as server:

        def load(place):
            return server.http.post("/v1/load_lora_adapter", json={"lora_name": "cite", "lora_path": place})

        assert "the hub does not have it" in load("org/missing").json()["error"]["message"]
        assert load("org/library/cite@v1").status_code == 200
        reply = server.complete(PROMPTS[0], NEW_TOKENS, model="cite")
    assert token_ids([reply]) == adapted_greedy("granite", "some")[:1]


def test_an_adapter_in_a_subfolder_is_downloaded_alone(hub):
    files = {f"{task}/lora/{name}": data for task in ("cite", "rank") for name, data in ADAPTER.items()}
    hub.add("org/library", files, "v1")
    ((name, folder),) = fetch_adapters("org/library/cite/lora@v1", "org/base")
    assert name == "org/library/cite/lora"
    assert names_in(folder) == set(ADAPTER)
    assert names_in(folder.parents[1]) == {f"cite/lora/{file}" for file in ADAPTER}
    with pytest.raises(Fatal, match="subfolders, such as org/library/cite/lora, org/library/rank/lora"):
        fetch_adapters("org/library@v1", "org/base")


@pytest.mark.parametrize(("model_id", "warnings"), [("org/base-FP8", 1), ("mirror/Base", 0)])
def test_an_adapter_whose_base_has_another_name_is_loaded_with_a_warning(hub, caplog, model_id, warnings):
    hub.add("org/lora", ADAPTER)
    assert names_in(fetch_adapters("org/lora", model_id)[0][1]) == set(ADAPTER)
    assert caplog.text.count(f"was trained for org/base, not {model_id}") == warnings


def test_a_mistyped_repository_or_revision_is_explained(hub):
    hub.add("org/base", MODEL)
    with pytest.raises(Fatal, match=r"org/bsae is not a folder.*spelling.*HF_TOKEN.*licence"):
        fetch("org/bsae")
    with pytest.raises(Fatal, match="org/base has no revision v9"):
        fetch("org/base", "v9")


def test_a_gated_repository_names_the_token_and_the_licence(hub, monkeypatch):
    hub.add("org/base", MODEL)
    hub.gates["org/base"] = "accepted"
    for token in "", "not-accepted":
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(Fatal, match=r"org/base is gated; accept its licence .* HF_TOKEN"):
            fetch("org/base")
    monkeypatch.setenv("HF_TOKEN", "accepted")
    assert names_in(fetch("org/base")) == set(MODEL)


@pytest.mark.parametrize(("route", "failures"), [("file", 4), ("info", 3), ("tree", 3)])
def test_a_503_is_retried(hub, route, failures):
    hub.add("org/base", MODEL)
    hub.outages[route] = failures
    assert names_in(fetch("org/base")) == set(MODEL)


@pytest.mark.parametrize("route", ["file", "info", "tree"])
def test_a_hub_that_keeps_failing_ends_the_start(hub, route):
    hub.add("org/base", MODEL)
    hub.outages[route] = 1000
    with pytest.raises(Fatal, match=r"cannot be downloaded from the hub: .*; try again later"):
        fetch("org/base")


@pytest.mark.parametrize("offline", [True, False])
def test_a_cached_model_starts_without_the_hub(hub, monkeypatch, offline):
    hub.add("org/base", MODEL)
    folder = fetch("org/base")
    hub.outages = dict.fromkeys(hub.outages, 1000)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert fetch("org/base") == folder


@pytest.mark.parametrize("on_hub", [True, False])
@pytest.mark.parametrize("config", [{}, {"config.json": MODEL["config.json"]}], ids=["bare", "with-a-config"])
@pytest.mark.parametrize(
    ("files", "message"),
    [
        (ADAPTER, "is a PEFT adapter, not a whole model; serve it with --model-id org/base --lora-adapters .*org/x"),
        (GGUF, "holds a model in GGUF, which Plait does not read; pass the safetensors model"),
    ],
    ids=["peft", "gguf"],
)
def test_another_format_as_the_model_is_named_with_what_to_do(hub, tmp_path, on_hub, config, files, message):
    hub.add("org/x", files | config)
    with pytest.raises(Fatal, match=message):
        fetch("org/x" if on_hub else write(tmp_path / "org/x", files | config))


def test_a_gguf_file_as_the_model_is_named(tmp_path):
    with pytest.raises(Fatal, match="holds a model in GGUF"):
        fetch(write(tmp_path / "m", GGUF) / "model-Q4_K_M.gguf")


def test_a_folder_of_several_models_is_not_taken_for_gguf(tmp_path):
    write(tmp_path / "a", GGUF)
    write(tmp_path / "b", MODEL)
    with pytest.raises(Fatal, match=r"has no config\.json"):
        fetch(tmp_path)


@pytest.mark.parametrize(
    ("file", "built", "unbuilt", "named"),
    [
        ("hf_quant_config.json", *({"quantization": {"quant_algo": each}} for each in ("NVFP4", "MXFP8")), "MXFP8"),
        ("quantize_config.json", {"bits": 4}, {"bits": 3}, "3-bit GPTQ"),
        ("quant_config.json", {"w_bit": 4}, {"w_bit": 4, "version": "GEMV"}, "AWQ in the gemv format"),
    ],
)
def test_a_scheme_in_a_file_of_its_own_is_judged_before_the_download(hub, tmp_path, file, built, unbuilt, named):
    hub.add("org/built", MODEL | {file: built})
    hub.add("org/unbuilt", MODEL | {file: unbuilt})
    with pytest.raises(Fatal, match=f"{named}.* is not supported"):
        fetch("org/unbuilt")
    assert not list(tmp_path.rglob("model.safetensors"))
    assert {"model.safetensors", file} <= set(names_in(fetch("org/built")))


def test_a_format_in_quantize_is_held_against_the_checkpoints(tmp_path, caplog):
    write(tmp_path / "plain", MODEL)
    write(tmp_path / "gptq", MODEL | {"quantize_config.json": {"bits": 4}})

    def warnings(folder, flag):
        caplog.clear()
        fetch_models(str(tmp_path / folder), None, None, False, False, flag)
        return caplog.text

    with pytest.raises(Fatal, match=r"--quantize awq names the format .* is not quantized; .*--quantize int8 or int4"):
        warnings("plain", "awq")
    assert "is not quantized, and is served as it is" in warnings("plain", "compressed-tensors")
    assert "says gptq, which is used" in warnings("gptq", "awq")
    assert warnings("gptq", "gptq_marlin") == warnings("gptq", "int8") == warnings("plain", "int4") == ""


def test_what_plait_download_fetches_is_found_offline(hub, monkeypatch, capsys):
    hub.add("org/base", MODEL, "v1")
    hub.add("org/draft", MODEL)
    hub.add("org/words", {"tokenizer.json": {}, "chat_template.jinja": b"chat", "model.safetensors": b"unused"})
    hub.add("org/library", {f"cite/{name}": data for name, data in ADAPTER.items()})
    line = "download org/base --revision v1 -tp 8 --port 1 --tokenizer org/words --spec-model org/draft"
    line += " --lora-modules a=org/library/cite"

    def download():
        typer.main.get_command(app).main(line.split(), "plait", standalone_mode=False)
        return [names_in(Path(folder)) for folder in capsys.readouterr().out.splitlines()]

    expected = [set(MODEL), {"config.json", "model.safetensors"}, {"tokenizer.json", "chat_template.jinja"}, {*ADAPTER}]
    assert download() == expected
    hub.repositories.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == expected
