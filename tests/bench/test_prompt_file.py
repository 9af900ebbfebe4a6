import pytest

from plait_bench.prompt_file import read_prompts
from plait_bench.prompts import user_turn
from plait_bench.settings import BenchError


def read(tmp_path, data, name="prompts.txt"):
    (tmp_path / name).write_bytes(data)
    return read_prompts(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", ["{}", '{{"prompt": "{}"}}'])
def test_prompts_survive_the_way_they_were_saved(tmp_path, encoding, line_end, form):
    texts = ["{x} or café?", "one\u2028line"]
    data = line_end.join(["", form.format(texts[0]), " ", form.format(texts[1]), ""]).encode(encoding)
    assert read(tmp_path, data) == [user_turn(text) for text in texts]


@pytest.mark.parametrize(
    ("line", "prompt"),
    [
        (b'{"question_id": 1, "turns": ["a", "b"]}', user_turn("a")),
        (b'{"prompt": "a", "messages": null}', user_turn("a")),
        (b'{"prompt": [5, 0]}', {"prompt": [5, 0]}),
        (b'{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}', user_turn("a")),
    ],
)
def test_each_kind_of_record_gives_its_prompt(tmp_path, line, prompt):
    assert read(tmp_path, line) == [prompt]


@pytest.mark.parametrize(
    "line",
    [b'{"prompt": "a",}', b'{"text": "a"}', b'{"prompt": " "}', b'{"turns": []}', b'{"messages": ["a"]}', b"caf\xe9"],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line):
    with pytest.raises(BenchError, match="line 3"):
        read(tmp_path, b'{"prompt": "a"}\r\n\r\n' + line)


@pytest.mark.parametrize(
    ("data", "name"), [(b"{'prompt': 'a'}", "a.jsonl"), (b'[\n{"prompt": "a"}\n]', "a.txt"), (b'["a", "b"]', "a.txt")]
)
def test_json_that_is_not_jsonl_is_not_taken_for_plain_text(tmp_path, data, name):
    with pytest.raises(BenchError, match="line 1"):
        read(tmp_path, data, name)


@pytest.mark.parametrize(("data", "cause"), [(b"\n \n", "no prompts"), ("a".encode("utf-16-le"), "save it as UTF-8")])
def test_a_file_with_no_readable_prompt_is_refused(tmp_path, data, cause):
    with pytest.raises(BenchError, match=cause):
        read(tmp_path, data)
