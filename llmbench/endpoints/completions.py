"""OpenAI's Completions API, which takes text or token ids with no chat template."""

from dataclasses import replace

import msgspec

from llmbench.endpoints import chat
from llmbench.endpoints.base import Fields, Prompt


def _read_prompt(body: Fields) -> Prompt:
    prompt = body.pop("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        if len(prompt) > 1:
            raise ValueError(
                f"the request has {len(prompt)} prompts, and a request is measured as one answer"
            )
        prompt = prompt[0]
    return prompt if isinstance(prompt, str) else msgspec.convert(prompt, list[int])


ENDPOINT = replace(
    chat.ENDPOINT,
    path="/completions",
    takes="text",
    write_prompt=lambda prompt: {"prompt": prompt},
    read_prompt=_read_prompt,
    cap_fields=("max_tokens",),
    constraints=None,
)
