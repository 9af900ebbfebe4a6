"""What the operator sets for requests that do not."""

from plait_router.text.tokenizer_files import load_tokenizer
from router.api.fake_engine import HELLO, serve
from router.text import toy_tokenizers as toys

CHAT = "/v1/chat/completions"


def test_a_servers_seed_gives_requests_the_same_seeds_in_every_run():
    def seeds(seed):
        with serve(None, seed=seed) as server:
            for fields in {"n": 2}, {"seed": 7}, {}:
                server.post("/v1/completions", prompt=[5], **fields).raise_for_status()
            return [request.seed for generation in server.engine.generations for request in generation.requests]

    first = seeds(0)
    assert (len(set(first)), first[2]) == (4, 7)
    assert seeds(0) == first != seeds(1)


def test_default_template_variables_yield_to_a_requests_own(tmp_path):
    template = "{{ enable_thinking }} {{ mood }} {{ messages[0].content }}"
    tokenizer = load_tokenizer(toys.save(tmp_path, toys.byte_level(), chat_template=template))
    with serve(tokenizer, template_variables={"enable_thinking": False, "mood": "calm"}) as server:

        def prompt(**fields):
            return tokenizer.decode(server.submitted(CHAT, **fields).prompt, skip_special_tokens=False)

        assert prompt(chat_template_kwargs={"mood": "glad"}) == "False glad Hello"
        assert prompt(reasoning_effort="high") == "True calm Hello"
        assert prompt() == "False calm Hello"
        count = server.http.post("/v1/messages/count_tokens", json={"messages": HELLO}).json()
        assert count == {"input_tokens": len(server.engine.generations[-1].request.prompt)}
