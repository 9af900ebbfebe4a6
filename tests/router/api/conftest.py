import logging

import pytest

from plait_router.text.tokenizer_files import load_tokenizer
from router.api.fake_engine import BODIES, serve, wait_until
from router.text import toy_tokenizers as toys


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    check = "{% if messages[0].role == 'assistant' %}{{ raise_exception('the user speaks first') }}{% endif %}"
    folder = toys.save(tmp_path_factory.mktemp("model"), toys.byte_level(), chat_template=check + toys.TEMPLATE)
    with serve(load_tokenizer(folder)) as server:
        yield server


@pytest.fixture
def server(running_server, caplog):
    """Every test also shows that nothing stays in the engine and that the server logs no error."""
    running_server.engine.reset()
    yield running_server
    wait_until(lambda: all(generation.cancelled for generation in running_server.engine.generations))
    running_server.http.get("/health")  # a turn of the loop, for the last handler to end in
    assert not [record for record in caplog.get_records("call") + caplog.records if record.levelno >= logging.ERROR]


@pytest.fixture(params=BODIES)
def route(request):
    return request.param
