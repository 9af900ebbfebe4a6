"""Saves small models once a test session."""

import json

from safetensors.torch import load_file, save_file

from small_models.adapters import adapted
from small_models.drafts import drafter
from small_models.targets import target


class Folders:
    def __init__(self, root):
        self.root = root

    def target(self, name):
        if not (folder := self.root / name).exists():
            target(name).save_pretrained(folder)
        return folder

    def draft(self, target_name, draft_name):
        if not (folder := self.root / f"{target_name}+{draft_name}").exists():
            drafter(target_name, draft_name).save(folder, base=self.target(target_name))
        return folder

    def adapter(self, target_name, adapter_name):
        if not (folder := self.root / f"{target_name}+lora-{adapter_name}").exists():
            adapted(target_name, adapter_name).save_pretrained(
                folder, save_embedding_layers=adapter_name == "everything"
            )
        return folder


def altered(source, folder, *, tensors=None, config=None):
    """A copy of a checkpoint, after the functions have changed its tensors and its config in place."""
    folder.mkdir()
    (file,) = source.glob("*.safetensors")
    stored, fields = load_file(file), json.loads((source / "config.json").read_text())
    for change, subject in (tensors, stored), (config, fields):
        if change:
            change(subject)
    save_file({name: tensor.clone() for name, tensor in stored.items()}, folder / file.name)
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def put(name, value):
    """A change for `altered`. The value may be a function of what is stored."""
    return lambda stored: stored.update({name: value(stored) if callable(value) else value})


def drop(*names):
    return lambda stored: [stored.pop(name) for name in names]
