"""`LLM` and `AsyncLLM`, used as scripts for vLLM use them."""

import asyncio
import json
import subprocess
import sys
import threading

import httpx
import psutil
import pydantic
import pytest
from transformers import PreTrainedTokenizerFast

import plait
from plait import LLM, ApiError, AsyncLLM, RequestOutputKind, SamplingParams, StartError, StructuredOutputsParams
from router.chat.models import function
from small_models.server import serve_in_process, wait_for
from small_models.talking import is_greedy, logprobs_after, save_talking

PROMPTS = ["Monday, Tuesday", "1, 2, 3", "Hello world"]
HELLO = [{"role": "user", "content": "Hello"}]
SMALL = dict(dtype="float32", max_model_len=512, max_batch_total_tokens=4096, threads=1)


def greedy(**fields):
    return SamplingParams(**dict(temperature=0, max_tokens=12, ignore_eos=True) | fields)


@pytest.fixture(scope="module")
def model(folders):
    return save_talking(folders.root)


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model, in_process=True, max_concurrent_requests=4, **SMALL) as running:
        yield running


@pytest.fixture(scope="module")
def async_llm(model):
    with AsyncLLM(model, in_process=True, **SMALL) as running:
        yield running


@pytest.fixture(scope="module")
def server(model):
    with serve_in_process(model, **SMALL) as running:
        yield running


def is_idle(llm):
    load = llm._frontend.running.engine._load()
    return load.running == load.waiting == 0


def test_texts_and_token_ids_get_the_tokens_of_transformers_in_their_order(llm):
    prompts = [*PROMPTS, {"prompt_token_ids": [5, 6, 7]}] * 3  # more than may be in flight
    outputs = llm.generate(prompts, greedy(), use_tqdm=False)
    assert [output.prompt for output in outputs] == [*PROMPTS, None] * 3
    assert outputs[3].prompt_token_ids == [5, 6, 7]
    for output in outputs:
        [answer] = output.outputs
        assert is_greedy(output.prompt_token_ids, answer.token_ids)
        assert answer.text == llm.get_tokenizer().decode(answer.token_ids, skip_special_tokens=True)
        assert (len(answer.token_ids), answer.finish_reason, output.finished) == (12, "length", True)


def test_seeded_samples_are_the_servers(llm, server):
    [output] = llm.generate(PROMPTS[0], greedy(temperature=0.9, seed=7, n=3), use_tqdm=False)
    served = server.complete(PROMPTS[0], 12, temperature=0.9, seed=7, n=3)
    assert [answer.token_ids for answer in output.outputs] == [choice.token_ids for choice in served.choices]
    assert len({tuple(answer.token_ids) for answer in output.outputs}) == 3


def test_each_prompt_may_have_its_own_settings(llm):
    outputs = llm.generate(PROMPTS[:2], [greedy(max_tokens=2), greedy(max_tokens=5)], use_tqdm=False)
    assert [len(output.outputs[0].token_ids) for output in outputs] == [2, 5]
    with pytest.raises(ApiError, match="2 of them for 3 prompts"):
        llm.generate(PROMPTS, [greedy(), greedy()])


def test_logprobs_are_those_of_transformers(llm):
    [output] = llm.generate(PROMPTS[0], greedy(logprobs=3, prompt_logprobs=0), use_tqdm=False)
    [answer] = output.outputs
    expected = logprobs_after(output.prompt_token_ids, answer.token_ids)
    for listed, row in zip(answer.logprobs, expected, strict=True):
        assert list(listed) == row.topk(3).indices.tolist()
        assert [each.logprob for each in listed.values()] == pytest.approx(row.topk(3).values.tolist(), abs=1e-4)
    assert answer.cumulative_logprob == pytest.approx(expected.max(-1).values.sum().item(), abs=1e-3)
    first, second, *_ = output.prompt_token_ids
    assert output.prompt_logprobs[0] is None
    expected = logprobs_after([first], [second])[0, second].item()
    assert output.prompt_logprobs[1][second].logprob == pytest.approx(expected, abs=1e-4)


def test_a_chat_with_tools_gets_the_servers_call(llm, server):
    tools = [function("switch", on={"type": "boolean"})]
    [output] = llm.chat(HELLO, SamplingParams(temperature=0, max_tokens=200), tools=tools, tool_choice="switch")
    served = server.client.chat.completions.create(
        model="tgi", messages=HELLO, tools=tools, tool_choice="switch", temperature=0, max_tokens=200
    )
    [call] = output.outputs[0].tool_calls
    assert (call.name, call.arguments) == ("switch", served.choices[0].message.tool_calls[0].function.arguments)
    assert isinstance(json.loads(call.arguments)["on"], bool)
    assert len(output.prompt_token_ids) == served.usage.prompt_tokens


def test_many_chats_follow_a_pydantic_class(llm):
    class Verdict(pydantic.BaseModel, extra="forbid"):
        good: bool

    params = SamplingParams(max_tokens=200, seed=1, structured_outputs=StructuredOutputsParams(json=Verdict))
    outputs = llm.chat([HELLO, HELLO * 2], params, use_tqdm=False)
    assert [type(Verdict.model_validate_json(output.outputs[0].text)) for output in outputs] == [Verdict] * 2


@pytest.mark.parametrize("fields", [{"temperature": -1}, {"thinking_token_budget": 5}, {"stop_token_ids": [10**6]}])
def test_a_bad_setting_raises_the_servers_error(llm, server, fields):
    with pytest.raises(ApiError) as raised:
        llm.generate(PROMPTS, SamplingParams(**fields))
    served = httpx.post(f"{server.url}/v1/completions", json={"prompt": PROMPTS[0], **fields})
    assert raised.value.openai_body() == served.json()


def test_max_tokens_beyond_the_context_is_lowered_as_in_vllm(llm):
    [output] = llm.generate({"prompt_token_ids": [5] * 500}, greedy(max_tokens=512), use_tqdm=False)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (12, "length")


def test_the_tokenizer_answers_as_that_of_transformers(llm, model):
    ours = llm.get_tokenizer()
    theirs = PreTrainedTokenizerFast.from_pretrained(model)
    options = dict(tools=[function("now")], add_generation_prompt=True)
    texts = theirs.apply_chat_template([HELLO, HELLO * 2], tokenize=False, **options)
    assert ours.apply_chat_template([HELLO, HELLO * 2], tokenize=False, **options) == texts
    ids = theirs.apply_chat_template(HELLO, return_dict=False, **options)
    assert ours.apply_chat_template(HELLO, **options) == ids
    assert ours.decode(ids) == theirs.decode(ids)
    assert ours.encode(texts[0]) == theirs.encode(texts[0])
    assert ours.convert_tokens_to_ids(ours.eos_token) == ours.eos_token_id == theirs.eos_token_id
    with pytest.raises(TypeError, match="return_tensors"):
        ours.apply_chat_template(HELLO, return_tensors="pt")


def test_a_thinking_budget_in_the_sampling_params_ends_a_chats_thought(folders):
    with LLM(save_talking(folders.root, "granite-4.2"), in_process=True, **SMALL) as llm:
        closing = llm.get_tokenizer().convert_tokens_to_ids("</think>")
        params = greedy(thinking_token_budget=0, logit_bias={closing: -100})
        [output] = llm.chat(HELLO, params, reasoning_effort="high", thinking_token_budget=None, use_tqdm=False)
    assert output.outputs[0].token_ids[0] == closing


def test_a_bad_prompt_is_named_and_leaves_the_engine_usable(llm):
    with pytest.raises(ApiError, match="the prompt is empty") as raised:
        llm.generate(["Hello", ""], greedy())
    assert "index 1" in raised.value.__notes__[0]
    with pytest.raises(TypeError, match="no argument tool"):
        llm.chat(HELLO, tool=[])
    assert llm.generate("Hello", greedy(), use_tqdm=False)[0].finished


def test_the_progress_bar_counts_the_prompts(llm, capsys):
    llm.generate(PROMPTS, greedy())
    assert "3/3" in capsys.readouterr().err


def test_it_works_inside_a_running_loop_as_in_a_notebook(llm):
    async def cell():
        return llm.generate("Hello", greedy(), use_tqdm=False)

    [output] = asyncio.run(cell())
    assert is_greedy(output.prompt_token_ids, output.outputs[0].token_ids)


def test_streams_of_each_kind_add_up_to_the_same_answer(async_llm):
    async def stream(kind):
        params = greedy(max_tokens=60, output_kind=kind)
        return [output.outputs[0] async for output in async_llm.generate("Hello", params)]

    async def all_kinds():
        return await asyncio.gather(*map(stream, RequestOutputKind))

    cumulative, deltas, [final] = asyncio.run(all_kinds())
    assert len(deltas) > 1
    assert "".join(delta.text for delta in deltas) == final.text == cumulative[-1].text
    assert [token for delta in deltas for token in delta.token_ids] == final.token_ids
    assert all(each.token_ids == final.token_ids[: len(each.token_ids)] for each in cumulative)


@pytest.mark.parametrize("way", ["abort", "cancel"])
def test_a_stream_that_is_given_up_leaves_the_engine(async_llm, way):
    counts = []

    async def read():
        async for output in async_llm.generate("Hello", greedy(max_tokens=500), request_id="mine"):
            counts.append(len(output.outputs[0].token_ids))

    async def give_up():
        reading = asyncio.create_task(read())
        while not counts:
            await asyncio.sleep(0.001)
        await async_llm.abort("mine") if way == "abort" else reading.cancel()
        await asyncio.wait([reading])

    asyncio.run(give_up())
    wait_for(lambda: is_idle(async_llm), "the engine to drop the request")
    assert counts[-1] < 500


def test_two_shards_give_the_same_tokens_and_leave_no_process(model):
    before = set(psutil.Process().children(recursive=True))
    with LLM(model, tensor_parallel_size=2, **SMALL) as llm:
        shards = set(psutil.Process().children(recursive=True)) - before
        outputs = llm.generate(PROMPTS, greedy(), use_tqdm=False)
    assert len(shards) == 2
    assert not any(shard.is_running() for shard in shards)
    assert all(is_greedy(output.prompt_token_ids, output.outputs[0].token_ids) for output in outputs)
    with pytest.raises(plait.EngineFailed, match="shut down"):
        llm.generate("Hello")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_length": 8}, "did you mean max_model_len"),
        ({"dtype": "int3"}, "dtype is 'int3'"),
        ({"kv_cache_dtype": "nvfp4"}, "nvfp4 is not supported; choose one of auto, float16"),
        ({"tokenizer_mode": "slow"}, "only 'auto'"),
        ({"kv_cache_dtype": "auto"}, "config.json"),
    ],
)
def test_a_start_that_fails_says_why(tmp_path, settings, message):
    threads = threading.active_count()
    with pytest.raises(StartError, match=message):
        LLM(tmp_path, in_process=True, **settings)
    assert threading.active_count() <= threads + 1  # the one loop of all engines


def test_importing_it_loads_no_heavy_package():
    script = "import sys, plait; print({'torch', 'pydantic', 'grpc', 'fastapi', 'typer'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
    assert all(getattr(plait, name) for name in plait.__all__)
