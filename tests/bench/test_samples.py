import pytest

from bench.mock_server import delta, event, usage
from plait_bench.samples import Recording, read_sample


def sample_of(*pieces, error=None):
    return read_sample(Recording(0.0, list(pieces), error))


def test_role_chunks_and_comments_are_not_a_first_token():
    sample = sample_of(
        (0.1, delta(role="assistant", content="")), (0.2, b": ping\n\n"), (0.5, delta("length", content="a"))
    )
    assert (sample.first_token_s, sample.error) == (0.5, None)


def test_time_per_token_divides_by_usage_not_by_chunks():
    sample = sample_of(
        (1.0, delta(content="a")), (1.5, delta(content="bc")), (3.0, delta("length", content="de")), (9.0, usage(5))
    )
    assert (sample.tokens, sample.time_per_token_s, sample.longest_gap_s, sample.text) == (5, 0.5, 1.5, "abcde")


def test_chunks_stand_in_for_tokens_only_without_usage():
    sample = sample_of((1.0, delta(content="a")), (2.0, delta(content="bc")), (2.0, delta("stop")))
    assert (sample.completion_tokens, sample.tokens) == (None, 2)


def test_the_end_of_sequence_token_is_timed_at_the_finish():
    sample = sample_of((1.0, delta(content="a")), (2.0, delta(content="b")), (3.0, delta("stop") + usage(3)))
    assert sample.time_per_token_s == 1.0


def test_an_answer_that_came_at_once_has_no_time_per_token():
    sample = sample_of((4.0, delta(content="all of it")), (4.001, delta("length") + usage(50)))
    assert (sample.first_token_s, sample.time_per_token_s) == (4.0, None)


def test_one_token_with_no_text_is_timed_at_the_finish():
    assert sample_of((0.1, delta(role="assistant")), (2.0, delta("length") + usage(1))).first_token_s == 2.0


@pytest.mark.parametrize(
    "chunk",
    [
        event({"choices": [{"text": "", "token_ids": [0]}]}),
        event({"choices": [{"text": "a"}]}),
        delta(reasoning_content="hm"),
        delta(tool_calls=[{"function": {"name": "f"}}]),
    ],
)
def test_every_kind_of_output_is_a_first_token(chunk):
    assert sample_of((1.0, chunk), (2.0, delta("stop"))).first_token_s == 1.0


def test_a_split_event_is_timed_by_its_last_byte():
    data = 'data:{"choices":[{"delta":{"content":"é\u2028"},"finish_reason":"stop"}]}\r\n'.encode()
    sample = sample_of(*((float(index), bytes([byte])) for index, byte in enumerate(data)))
    assert (sample.text, sample.first_token_s) == ("é\u2028", len(data) - 1)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (event({"error": {"message": "out of memory"}}), "error event: out of memory"),
        (event({"object": "error", "message": "out of memory"}), "error event: out of memory"),
        (b"error: out of memory\n\n", "error event: out of memory"),
        (b"data: [DONE]\n\n", "the stream ended without a finish reason"),
        (delta("abort"), "the stream ended with the finish reason 'abort'"),
        (b"data: {oops\n\n", "malformed event: {oops"),
        (event({"choices": [3]}), 'malformed event: {"choices": [3]}'),
    ],
)
def test_a_bad_ending_is_named(ending, error):
    assert sample_of((1.0, delta(content="a")), (2.0, ending)).error == error


def test_a_cut_connection_is_not_blamed_on_the_half_event_it_left():
    assert sample_of((1.0, b'data: {"cho'), error="cut").error == "cut"
