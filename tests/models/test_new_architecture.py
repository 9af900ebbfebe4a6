"""The guide to adding an architecture, run as it is written."""

import re
import sys
import types
from pathlib import Path

from plait_models.architectures.registry import ARCHITECTURES
from plait_router.generation import Request
from small_models.in_process import generate, load, tokens_of
from small_models.targets import NEW_TOKENS, PROMPTS, build, continued


def test_the_guides_file_and_line_give_the_tokens_of_transformers(tmp_path, monkeypatch):
    guide = (Path(__file__).parents[2] / "docs/new-architecture.md").read_text()
    source, line = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    module = types.ModuleType("plait_models.architectures.qwen")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source, vars(module))
    monkeypatch.setitem(ARCHITECTURES, *re.findall(r'"(.*?)"', line))
    model = build("qwen3", head_dim=16)
    model.save_pretrained(tmp_path)
    updates = generate(load(tmp_path), [Request(prompt, NEW_TOKENS) for prompt in PROMPTS], draft_size=3)
    assert tokens_of(updates) == continued(model)
