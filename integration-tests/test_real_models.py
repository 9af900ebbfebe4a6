"""Published checkpoints, by their hub ids."""

import functools
import itertools
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download

from plait_kernels.reference.backend import ReferenceKernels
from plait_router.generation import Request
from small_models.in_process import generate, load
from small_models.literate import TEXT
from small_models.server import PLAIT, serve, token_ids

pytestmark = pytest.mark.real_models

GRANITE = "ibm-granite/granite-4.0-350m"
MODELS = [GRANITE, "ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
QUESTIONS = ["Why is the sky blue?", "Repeat three times: the quick brown fox jumps.", "Écris un haïku. 日本語でも。"]


def chat(question):
    return [{"role": "user", "content": question}]


def cases():
    """On a CPU, bf16 weights are computed with in fp32."""
    for model_id, shards, speculate in itertools.product(MODELS, (1, 2), (0, 3)):
        quick = (model_id, shards, speculate) == (GRANITE, 2, 3)
        dtype, marks = "auto" if speculate else "float32", [] if quick else [pytest.mark.slow]
        yield pytest.param(model_id, shards, speculate, dtype, marks=marks)


@pytest.mark.parametrize(("model_id", "shards", "speculate", "dtype"), list(cases()))
def test_greedy_tokens_are_those_of_transformers(model_id, shards, speculate, dtype):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    prompts = [tokenizer.apply_chat_template(chat(q), add_generation_prompt=True)["input_ids"] for q in QUESTIONS]
    flags = ["--num-shard", shards, "--speculate", speculate, "--dtype", dtype, "--max-batch-prefill-tokens", 29]
    with serve("--model-id", model_id, "--device", "cpu", *flags) as server:
        replies = server.complete_all(prompts, 32)

    model = transformers.AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.float32)
    for prompt, answer in zip(prompts, token_ids(replies), strict=True):
        with torch.no_grad():  # each token is the most likely one after those before it
            logits = model(torch.tensor([prompt + answer[:-1]]), use_cache=False, logits_to_keep=32).logits
        assert answer == logits[0].argmax(-1).tolist()
    accepted = sum(reply.usage.completion_tokens_details.accepted_prediction_tokens for reply in replies)
    assert (accepted > 0) == (speculate > 0)


def test_granite_chats_streams_stops_and_is_benchmarked():
    with serve("--model-id", GRANITE, "--speculate-policy", "fixed") as server:
        assert "bundled MedusaV2 drafts of 3" in server.log.read_text()
        assert [model.id for model in server.client.models.list()] == [GRANITE]
        ask = functools.partial(server.client.chat.completions.create, model=GRANITE, temperature=0)
        reply = ask(messages=chat("What is the capital of France?"))
        assert "Paris" in reply.choices[0].message.content
        assert reply.choices[0].finish_reason == "stop"
        usage = {"include_usage": True}
        *chunks, last = ask(messages=chat("What is the capital of France?"), stream=True, stream_options=usage)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.choices[0].message.content
        cached = [each.usage.prompt_tokens_details.cached_tokens for each in (reply, last)]
        assert cached == [0, reply.usage.prompt_tokens - 1]
        last.usage.prompt_tokens_details.cached_tokens = 0
        assert last.usage == reply.usage
        # The fixed policy has no n-grams beside a draft model, so these hits are the bundled heads' own.
        usage = ask(messages=chat("How do bees make honey?"), max_tokens=64).usage
        assert usage.completion_tokens_details.accepted_prediction_tokens >= 6

        prompt = "one two three four five six seven " * 3 + "one two"
        for stop, text in ("ree", " th"), ("our", " three f"), ("ive", " three four f"), ("six", " three four five "):
            assert server.complete(prompt, 20, stop=stop).choices[0].text == text

        flags = ["--rounds", "2", "--max-tokens", "8", "--json", "-"]
        bench = subprocess.run([*PLAIT, "bench", server.url, *flags], capture_output=True, check=True)
        summary = json.loads(bench.stdout)["levels"][0]["results"][0]["summary"]
        assert (summary["failed"], summary["mean_completion_tokens"]) == (0, 8)
        assert summary["tokens_per_step"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "passages", "most"), [("int8", 16, 0.005), ("fp8", 16, 0.1)])
def test_8_bit_weights_stay_near_fp32_on_real_text(scheme, passages, most):
    """The text is Python's manual. FP8 runs on the reference kernels, as the C ones have none."""
    name = "ibm-granite/granite-4.0-350m"
    exact = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT)["input_ids"]
    kernels = ReferenceKernels(torch.device("cpu")) if scheme == "fp8" else None
    models, states = load(Path(hf_hub_download(name, "config.json")).parent, kernels=kernels, scheme=scheme), []
    models, divergences, agree = replace(models, watcher=lambda _, hidden: states.append(hidden)), [], []
    for start in range(0, 2000 * passages, 2000):
        generate(models, [Request(tuple(passage := tokens[start : start + 256]), 1)])
        with torch.no_grad():
            want = exact(torch.tensor([passage]), use_cache=False).logits[0].log_softmax(1)
        got = models.target.logits(states.pop()).log_softmax(1)
        divergences.append((want.exp() * (want - got)).sum(1))
        agree.append((want.argmax(1) == got.argmax(1)).float())
    print(f"mean KL {torch.cat(divergences).mean():.4f}; same top token {torch.cat(agree).mean():.1%}")
    assert torch.cat(divergences).mean() <= most
