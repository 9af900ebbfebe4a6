"""Parameters of other servers that would change the output. To ignore one would give a wrong answer in silence."""

import json
from collections.abc import Mapping
from typing import Any

from plait_router.api.errors import ApiError

# Each parameter has the values, besides null, that ask for nothing and so are accepted.
NeutralValues = Mapping[str, tuple[Any, ...]]

_ON_BOTH_ROUTES: NeutralValues = {
    # Choices and scores
    "n": (1,),
    "best_of": (1,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "echo": (False,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    # Sampling
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "repeat_penalty": (1,),
    "logit_bias": ({},),
    "logits_processors": ([],),
    "min_p": (0,),
    "typical_p": (1,),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "do_sample": (),
    "watermark": (False,),
    # Stopping and decoding
    "max_new_tokens": (),
    "n_predict": (),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    # Structured output
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "structural_tag": (),
    "grammar": (),
    "json_schema": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    # Tools
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "web_search_options": (),
    # The prompt and the model
    "suffix": ("",),
    "documents": ([],),
    "truncate_prompt_tokens": (),
    "truncate": (),
    "prompt_embeds": (),
    "adapter_id": (),
}

UNSUPPORTED_IN_COMPLETIONS: NeutralValues = {**_ON_BOTH_ROUTES, "add_special_tokens": (True,)}

UNSUPPORTED_IN_CHAT: NeutralValues = {
    **_ON_BOTH_ROUTES,
    "add_special_tokens": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "reasoning_effort": ("none",),
    "modalities": (["text"],),
    "audio": (),
}


def refuse_unsupported(fields: Mapping[str, Any], unsupported: NeutralValues) -> None:
    for name, value in fields.items():
        if value is None or name not in unsupported:
            continue
        if not any(_same(value, neutral) for neutral in unsupported[name]):
            ways_out = ["leave it out", *(f"send {json.dumps(neutral)}" for neutral in unsupported[name])]
            raise ApiError(f"not supported; {' or '.join(ways_out)}", name, code="unsupported_parameter")


def _same(value: object, neutral: object) -> bool:
    # Python takes 0 for False, but `logprobs: 0` asks for the chosen token's log-probability.
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
