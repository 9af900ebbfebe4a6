"""Checkpoints as they are really stored, and broken ones."""

import json
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from plait_models import weights
from plait_models.checkpoint import Checkpoint
from plait_models.drafts.medusa import MedusaV1, MedusaV2
from plait_models.errors import LoadError
from plait_models.layers.attention import make_rope
from plait_models.sharding import Ranks
from plait_models.weights import Weights
from plait_router.generation import Request
from small_models.folders import altered, drop, put
from small_models.in_process import c_kernels, generate, load, tokens_of
from small_models.targets import NEW_TOKENS, PROMPTS, VOCAB, WIDTH, build, greedy, target

EMBEDDING, NORM = "model.embed_tokens.weight", "model.norm.weight"


def answers(models, **options):
    return tokens_of(generate(models, [Request(prompt, NEW_TOKENS) for prompt in PROMPTS], **options))


@pytest.mark.parametrize("name", ["hybrid-dense-rope", "llama", "cohere2"])
def test_configs_in_the_spelling_of_transformers_4_load_alike(folders, tmp_path, name):
    def respell(config):
        rope = config.pop("rope_parameters")
        config.update(rope_theta=rope.pop("rope_theta"), torch_dtype=config.pop("dtype"))
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
        if name == "cohere2":
            del config["layer_types"], config["tie_word_embeddings"]
            config["sliding_window_pattern"] = 2
        elif "layer_types" in config:
            config["layer_types"] = ["mamba", "attention", "mamba"]

    assert answers(load(altered(folders.target(name), tmp_path / "m", config=respell))) == greedy(name)


@pytest.mark.parametrize("original", [True, False])
def test_experts_load_under_both_names_and_from_several_files(tmp_path, original):
    target("hybrid").save_pretrained(tmp_path, max_shard_size="100KB", save_original_format=original)
    names = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert ("model.layers.0.block_sparse_moe.router.layer.weight" in names) == original
    assert answers(load(tmp_path)) == greedy("hybrid")


@pytest.mark.parametrize("factor", [1, 1.0, None])
def test_a_rotary_factor_that_means_the_whole_head_is_accepted(folders, tmp_path, factor):
    folder = altered(folders.target("llama"), tmp_path / "m", config=put("partial_rotary_factor", factor))
    assert answers(load(folder)) == greedy("llama")


@pytest.mark.parametrize(
    "change",
    [
        put("original_max_position_embeddings", 128),
        lambda config: config["rope_parameters"].pop("original_max_position_embeddings"),
    ],
    ids=["at-the-top", "absent"],
)
def test_the_original_context_of_llama3_rope_is_found_as_in_transformers(folders, tmp_path, change):
    folder = altered(folders.target("llama"), tmp_path / "m", config=change)
    want = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(folder)).inv_freq
    rope = make_rope(Checkpoint.open(folder).architecture(), torch.device("cpu"))
    torch.testing.assert_close(rope.frequencies, want)


@pytest.mark.parametrize("indexed", [True, False])
def test_weight_files_may_have_any_names(folders, tmp_path, indexed):
    shutil.copy(folders.target("llama") / "config.json", tmp_path)
    tensors = load_file(folders.target("llama") / "model.safetensors")
    files = {name: f"weights-{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, tmp_path / file)
    (tmp_path / "adapter_model.safetensors").touch()
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert answers(load(tmp_path)) == greedy("llama")


def test_two_versions_of_the_weights_with_no_index_are_refused(folders, tmp_path):
    shutil.copy(folders.target("llama") / "config.json", tmp_path)
    for name in "step-1", "step-2":
        shutil.copy(folders.target("llama") / "model.safetensors", tmp_path / f"{name}.safetensors")
    with pytest.raises(LoadError, match=r"is in both step-1\.safetensors and step-2\.safetensors"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_are_computed_with_as_in_fp32(folders, tmp_path, dtype):
    def halve(stored):
        stored.update({name: tensor.to(dtype) for name, tensor in stored.items()})

    folder = altered(folders.target("hybrid"), tmp_path / "m", tensors=halve)
    assert answers(load(folder, dtype=dtype)) == answers(load(folder, dtype=torch.float32))


def test_a_stored_copy_of_a_tied_head_is_not_loaded(folders, tmp_path):
    copy = put("lm_head.weight", lambda stored: stored[EMBEDDING])
    model = load(altered(folders.target("cohere2"), tmp_path / "m", tensors=copy)).target
    assert model.lm_head is model.embedding


def test_a_stored_head_that_differs_from_the_tied_one_is_used_as_transformers_does(folders, tmp_path):
    other = put("lm_head.weight", lambda stored: stored[EMBEDDING].flip(0))
    folder = altered(folders.target("cohere2"), tmp_path / "m", tensors=other)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(folder)
    want = [int(oracle(torch.tensor([prompt])).logits[0, -1].argmax()) for prompt in PROMPTS]
    assert [answer[0] for answer in answers(load(folder))] == want


@pytest.mark.parametrize("name", ["hybrid", "cohere2"])
def test_each_of_two_ranks_reads_about_half_of_every_large_tensor(folders, name, monkeypatch):
    shares, read = {}, Weights.read

    def counted(self, tensor_name, shape, *slicing):
        part = read(self, tensor_name, shape, *slicing)
        shares[tensor_name] = part.numel() / torch.Size(shape).numel()
        return part

    monkeypatch.setattr(Weights, "read", counted)
    Checkpoint.open(folders.target(name)).load_target(c_kernels(), Ranks(1, 2), torch.float32)
    whole = {name for name, share in shares.items() if share > 0.6}
    assert len(whole) < len(shares) / 2
    assert all(re.search(r"layernorm|model\.norm|router|out_proj\.bias", name) for name in whole)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(tensors=drop(NORM)), "tensor model.norm.weight is missing"),
        (dict(tensors=put("model.extra", torch.ones(1))), "unexpected tensor model.extra"),
        (dict(tensors=put(NORM, torch.ones(5))), r"model.norm.weight has shape \[5\], but \[48\] is expected"),
        (dict(tensors=put(NORM, torch.ones(WIDTH, dtype=torch.int8))), "model.norm.weight is torch.int8"),
        (dict(config=put("tie_word_embeddings", False)), "tensor lm_head.weight is missing"),
        (dict(config=put("model_type", "gpt2")), "unknown architecture .model_type 'gpt2'"),
        (dict(config=put("architectures", ["BertModel"])), "unknown architecture .*BertModel"),
        (dict(config=put("quantization_config", {"bits": 4})), "quantization_config with no quant_method"),
        (dict(config=put("hidden_act", "gelu")), "hidden_act is 'gelu'"),
        (dict(config=put("rope_parameters", {"rope_type": "yarn"})), "rope_type is 'yarn', but its factor is missing"),
        (dict(config=put("rope_parameters", {"rope_type": "longrope"})), "rope_type is 'longrope'"),
        (dict(config=put("partial_rotary_factor", 0.5)), "partial_rotary_factor is 0.5: RoPE over a part of each head"),
        (dict(config=put("rope_parameters", {"partial_rotary_factor": 0.5})), "partial_rotary_factor is 0.5: RoPE"),
        (dict(config=put("rope_parameters", {"full_attention": {"rope_theta": 9}})), "for each layer type .full_att"),
        (dict(config=put("layer_types", ["mamba"])), "layer_types lists 1 layers, not 3"),
        (dict(config=put("num_experts_per_tok", 9)), "num_experts_per_tok must be from 1 to 5"),
        (dict(config=drop("hidden_size")), "hidden_size: Field required"),
    ],
)
def test_a_broken_checkpoint_is_refused_by_its_fault(folders, tmp_path, change, message):
    with pytest.raises(LoadError, match=message):
        load(altered(folders.target("hybrid"), tmp_path / "m", **change))


@pytest.mark.parametrize("keep", [0, 4, 100, -1])
def test_a_truncated_file_is_named(folders, tmp_path, keep):
    file = altered(folders.target("llama"), tmp_path / "m") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(LoadError, match=r"model\.safetensors is truncated or damaged"):
        load(file.parent)


def test_medusa_v2_heads_are_one_matrix_and_use_the_targets_own_head(folders):
    models = load(folders.target("llama"), folders.draft("llama", "medusa-v2"), 2)
    assert isinstance(models.drafter, MedusaV2)
    assert models.drafter.head.matrix is models.target.lm_head.matrix
    assert models.drafter.blocks.projection.matrix.outputs == 2 * WIDTH


def test_medusa_heads_are_counted_by_their_tensors_and_unused_ones_are_not_read(folders, tmp_path):
    heads = folders.draft("llama", "medusa-v1")
    miscounted = load(folders.target("llama"), altered(heads, tmp_path / "a", config=put("medusa_num_heads", 2)))
    assert isinstance(miscounted.drafter, MedusaV1)
    assert miscounted.drafter.heads == 4
    last_is_broken = altered(heads, tmp_path / "b", tensors=put("3.2.weight", torch.ones(1)))
    assert len(load(folders.target("llama"), last_is_broken, 3).drafter.outputs) == 3


@pytest.mark.parametrize("layout", ["eagle", "eagle-cohere"])
def test_eagle_shares_the_targets_tables_unless_it_has_its_own(folders, tmp_path, layout):
    base, draft = folders.target("cohere2"), folders.draft("cohere2", layout)
    tied = load(base, draft)
    assert tied.drafter.embedding is tied.drafter.lm_head is tied.target.embedding

    embedding, head = torch.randn(2, VOCAB, WIDTH)
    own = {EMBEDDING if layout == "eagle-cohere" else "embed_tokens.weight": embedding, "lm_head.weight": head}
    untied = load(base, altered(draft, tmp_path / "d", tensors=lambda stored: stored.update(own))).drafter
    assert torch.equal(untied.embedding.embed(torch.arange(VOCAB, dtype=torch.int32)), embedding)
    assert torch.equal(untied.lm_head.logits(torch.eye(WIDTH)), head.T)


def test_a_pickled_eagle_drafts_like_its_safetensors_twin(folders, tmp_path):
    draft = altered(folders.draft("llama", "eagle"), tmp_path / "d")
    request = [Request(PROMPTS[2], NEW_TOKENS, seed=0)]
    want = generate(load(folders.target("llama"), draft), request, draft_size=3)
    torch.save(load_file(draft / "model.safetensors"), draft / "pytorch_model.bin")
    (draft / "model.safetensors").unlink()
    assert generate(load(folders.target("llama"), draft), request, draft_size=3) == want


@pytest.mark.parametrize(
    ("drafter", "size", "change", "message"),
    [
        ("medusa-v1", 2, dict(tensors=drop("0.2.weight")), "tensor 0.2.weight is missing"),
        ("medusa-v2", 2, dict(tensors=put("0.1.linear.bias", torch.ones(1))), "unexpected tensor 0.1.linear.bias"),
        ("medusa-v2", 2, dict(config=put("medusa_num_layers", 2)), "tensor 0.1.linear.bias is missing"),
        ("eagle-cohere", 2, dict(tensors=drop("model.fc.bias")), "tensor model.fc.bias is missing"),
        ("eagle", 2, dict(tensors=drop("fc.weight")), "is no draft model"),
    ],
)
def test_a_broken_draft_is_refused_by_its_fault(folders, tmp_path, drafter, size, change, message):
    with pytest.raises(LoadError, match=message):
        load(folders.target("llama"), altered(folders.draft("llama", drafter), tmp_path / "d", **change), size)


@pytest.mark.parametrize(
    ("drafter", "other", "message"),
    [
        *((d, dict(hidden_size=32), "hidden size is 48, but the target's is 32") for d in ("medusa-v2", "eagle")),
        *((d, dict(vocab_size=70), "vocabulary size is 67, but the target's is 70") for d in ("medusa-v1", "eagle")),
    ],
)
def test_a_draft_for_another_model_is_refused(folders, tmp_path, drafter, other, message):
    build("llama", **other).save_pretrained(tmp_path)
    with pytest.raises(LoadError, match=f"is a draft for another model: its {message}"):
        load(tmp_path, folders.draft("llama", drafter))


@pytest.mark.parametrize("kind", ["cohere", "cohere2"])
def test_rms_norm_eps_makes_every_norm_of_a_cohere_draft_an_rms_norm(folders, tmp_path, kind):
    def change(config):
        config.update(model_type=kind, rms_norm_eps=0.01)
        del config["layer_types"]

    draft = altered(folders.draft("cohere2", "eagle-cohere"), tmp_path / "d", config=change)
    eagle = load(folders.target("cohere2"), draft).drafter
    assert {(part.norm.centered, part.norm.eps) for part in [eagle, *eagle.layers]} == {(False, 0.01)}
    assert eagle.layers[0].spec.window == (5 if kind == "cohere2" else None)


def test_small_tensors_share_a_mapping_that_does_not_last(tmp_path, monkeypatch):
    save_file({str(i): torch.full((10,), float(i)) for i in range(12)}, tmp_path / "model.safetensors")
    stored = weights.find_weights(tmp_path)
    opened, safe_open = [], weights.safe_open
    monkeypatch.setattr(weights, "safe_open", lambda path, kind: opened.append(path) or safe_open(path, kind))
    monkeypatch.setattr(weights, "_PARAMETERS_A_MAPPING", 40)
    tensors = [stored.read(str(i), (10,)) for i in range(12)]
    assert [tensor.mean() for tensor in tensors] == list(range(12))
    assert len(opened) == 3
