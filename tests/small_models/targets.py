"""One small model for each feature of each architecture."""

import functools

import torch
import transformers

VOCAB = 67  # a prime, so that no shard count divides it
WIDTH = 48

_SIZES = dict(
    vocab_size=VOCAB, hidden_size=WIDTH, intermediate_size=35, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=512, bos_token_id=None, eos_token_id=1, pad_token_id=None,
)  # fmt: skip
_MULTIPLIERS = dict(embedding_multiplier=3.0, residual_multiplier=0.7, attention_multiplier=0.4, logits_scaling=2.0)
_EXPERTS = dict(num_local_experts=5, num_experts_per_tok=2)
_HYBRID = _MULTIPLIERS | dict(
    num_hidden_layers=3, layer_types=["linear_attention", "full_attention", "linear_attention"], mamba_n_heads=12,
    mamba_d_state=10, mamba_chunk_size=16, shared_intermediate_size=27,
)  # fmt: skip
_LLAMA3 = dict(
    rope_type="llama3", rope_theta=500.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=32,
)  # fmt: skip

TARGETS = {
    "hybrid": ("granitemoehybrid", _HYBRID | _EXPERTS | dict(tie_word_embeddings=True, mamba_proj_bias=True)),
    "hybrid-dense-rope": (
        "granitemoehybrid",
        _HYBRID
        | dict(num_local_experts=0, position_embedding_type="rope", mamba_n_groups=3, mamba_proj_bias=True)
        | dict(attention_bias=True, num_key_value_heads=1, time_step_limit=(0.05, 0.4)),
    ),
    "mamba-experts-only": (
        "granitemoehybrid",
        _HYBRID
        | _EXPERTS
        | dict(layer_types=["linear_attention"] * 3, shared_intermediate_size=0, mamba_n_groups=2)
        | dict(mamba_conv_bias=False, mamba_d_conv=3),
    ),
    "granite": ("granite", _MULTIPLIERS | dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)),
    "granitemoe": ("granitemoe", _MULTIPLIERS | _EXPERTS),
    "granitemoeshared": ("granitemoeshared", _MULTIPLIERS | _EXPERTS | dict(shared_intermediate_size=27)),
    "llama": ("llama", dict(rope_parameters=_LLAMA3, num_attention_heads=6, num_key_value_heads=3, head_dim=16)),
    "cohere": ("cohere", dict(use_qk_norm=True, num_key_value_heads=1, logit_scale=0.5)),
    "cohere2": (
        "cohere2",
        dict(sliding_window=7, layer_types=["sliding_attention", "full_attention"], logit_scale=0.5),
    ),
}


@torch.no_grad()
def randomize(model):
    """Every parameter matters to the result, and Mamba remembers for tens of tokens."""
    for name, parameter in model.named_parameters():
        if "norm" in name or name.endswith(".D"):
            parameter.normal_(1, 0.3)
        elif name.endswith("A_log"):
            parameter.uniform_(-3, 1)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-3, 0)
        else:
            parameter.normal_(0, 0.08 if "embed_tokens" in name else 0.2)
    model.lm_head.weight[10::11] *= 2  # some tokens are common, as in text, so that n-gram drafts have a chance
    return model.eval()


def build(kind, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(_SIZES | fields))
    plain = dict(attn_implementation="eager", experts_implementation="eager")
    return randomize(transformers.AutoModelForCausalLM.from_config(config, **plain))


@functools.cache
def target(name):
    kind, fields = TARGETS[name]
    return build(kind, **fields)


def _prompts():
    generator = torch.Generator().manual_seed(1)
    random = [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in (1, 2, 16, 37)]
    return [tuple(prompt) for prompt in [*random, [5, 6, 7, 8] * 5]]


PROMPTS = _prompts()
NEW_TOKENS = 36  # enough to wrap the Mamba ring and to cross pages


@functools.cache
def greedy(name):
    """transformers' continuation of each prompt. It runs the whole sequence for each token, with no cache."""
    return continued(target(name))


def continued(model):
    texts = [list(prompt) for prompt in PROMPTS]
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            logits = model(padded(texts), use_cache=False).logits
        for text, row in zip(texts, logits, strict=True):
            text.append(int(row[len(text) - 1].argmax()))
    return [text[-NEW_TOKENS:] for text in texts]


def padded(texts):
    return torch.nn.utils.rnn.pad_sequence([torch.tensor(text) for text in texts], batch_first=True)
