"""What only the engine can settle: each conversation's adapter, the lengths of recorded answers, and the logit bias."""

from collections.abc import Sequence
from functools import cache
from itertools import cycle
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from llmbench.config.rules import require_choice
from llmbench.config.sampling import MAX_BIAS_ENTRIES, SamplingConfig, validated_bias
from llmbench.config.workload import BASE_MODEL, MAX_OUTPUT_TOKENS, WorkloadConfig
from llmbench.core.errors import UserError
from llmbench.core.plan import Lane, Plan, Recorded, Turn
from llmbench.sources.files import MAX_LINE_BYTES, decode_json, open_text
from llmbench.sources.saved import FORMAT
from llmbench.workloads.arrivals import random_stream
from llmbench.workloads.tokenizer import Tokenizer


def assign_adapters(lane: Lane, workload: WorkloadConfig, adapters: Sequence[str], seed: int) -> Lane:
    """A row's own adapter wins, except that `adapter_mix=base` sends everything to the base model."""
    mix, models = workload.adapter_mix, {each.model for each in lane.conversations}
    # A logged model that is not one of the engine's adapters was the base model. If the log names no adapter at
    # all, a mix that the user chose applies, which answers "what if this traffic went to adapters?".
    is_chosen = mix != WorkloadConfig.adapter_mix and models.isdisjoint(adapters)
    logged = {name: name if name in adapters else BASE_MODEL for name in models if name and not is_chosen}
    own = [each.adapter or logged.get(each.model or "") for each in lane.conversations]
    if adapters and set(own) == {BASE_MODEL} and logged:
        lane = lane.noting(
            "The rows name none of the engine's adapters, so all go to the base model. "
            "To spread them over the adapters, set workload.adapter_mix=uniform."
        )
    if mix == BASE_MODEL:
        names = [BASE_MODEL] * len(own)
    else:
        if unknown := sorted({name for name in own if name} - {*adapters, BASE_MODEL}):
            raise UserError(
                f"Rows of {lane.source.name} ask for adapters that the engine lacks: {', '.join(unknown[:10])}. "
                f"It has {', '.join(adapters) or 'none'}. Add them to engine.lora.adapters, "
                "or set workload.adapter_mix=base"
            )
        if not adapters and mix == "round_robin" and not any(each.adapter for each in lane.conversations):
            return lane
        # In a saved plan that has adapters, a conversation without one went to the base model.
        settled = lane.source.format == FORMAT and any(own)
        drawn = iter([BASE_MODEL] * len(own) if settled else _draw(own.count(None), workload, adapters, seed))
        names = [name or next(drawn) for name in own]
    conversations = (
        replace(each, adapter=None if name == BASE_MODEL else name)
        for each, name in zip(lane.conversations, names, strict=True)
    )
    return replace(lane, conversations=tuple(conversations))


def _draw(count: int, workload: WorkloadConfig, adapters: Sequence[str], seed: int) -> list[str]:
    mix, share = workload.adapter_mix, workload.base_share
    if isinstance(mix, dict):
        names, weights = [str(name) for name in mix], np.array(list(mix.values()), float)
        for name in names:
            require_choice("workload.adapter_mix", name, [*adapters, BASE_MODEL])
    elif not adapters:  # the baseline of a sweep over engine/lora
        return [BASE_MODEL] * count
    elif mix == "round_robin":
        turn = cycle(adapters)
        base_so_far = np.floor(np.arange(count + 1) * share + 0.5)
        return [BASE_MODEL if is_base else next(turn) for is_base in np.diff(base_so_far).tolist()]
    else:
        exponent = workload.zipf_exponent if mix == "zipf" else 0
        names, weights = list(adapters), np.arange(1.0, len(adapters) + 1) ** -exponent
    shares = [*(weights / weights.sum() * (1 - share)), share]
    names.append(BASE_MODEL)
    return [names[index] for index in random_stream(seed, "adapters").choice(len(names), count, p=shares)]


def needs_answer_lengths(lane: Plan | Lane) -> bool:
    return any(turn.recorded and turn.recorded.text for turn in lane.turns())


def size_from_answers(lane: Lane, tokenizer: Tokenizer | None) -> Lane:
    """The reader leaves an answer in `Turn.recorded.text`, because only the model's tokenizer can count it."""
    if not needs_answer_lengths(lane):
        return lane
    if tokenizer is None:
        raise UserError("workload.output_len=answers counts the answers' tokens: set engine.tokenizer")
    count = cache(tokenizer.count)

    def sized(turn: Turn) -> Turn:
        if not (turn.recorded and turn.recorded.text):
            return turn
        tokens = min(max(count(turn.recorded.text), 1), MAX_OUTPUT_TOKENS)
        rest = replace(turn.recorded, text=None)
        return replace(
            turn, max_tokens=tokens, exact_output=True, recorded=None if rest == Recorded() else rest
        )

    return lane.map_turns(sized)


def resolve_logit_bias(sampling: SamplingConfig, tokenizer: Tokenizer | None, seed: int) -> dict[int, float]:
    """Merges the random bias, the file and the inline entries. A later source overrides an earlier one."""
    bias = dict.fromkeys(_random_ids(sampling.random_bias_count, tokenizer, seed), sampling.random_bias_value)
    from_file = _read_bias(Path(sampling.logit_bias_file).expanduser()) if sampling.logit_bias_file else {}
    for key, entries in (("logit_bias_file", from_file), ("logit_bias", sampling.logit_bias)):
        if tokenizer is not None and max(entries, default=0) >= tokenizer.vocab_size:
            raise UserError(
                f"sampling.{key} has the id {max(entries)}, and the ids of {tokenizer.name} "
                f"are 0 to {tokenizer.vocab_size - 1}"
            )
        bias |= entries
    return bias


def _random_ids(count: int, tokenizer: Tokenizer | None, seed: int) -> list[int]:
    if not count:
        return []
    if tokenizer is None:
        raise UserError("sampling.random_bias_count needs the model's vocabulary: set engine.tokenizer")
    ids = tokenizer.ordinary_ids
    if count > len(ids):
        raise UserError(
            f"sampling.random_bias_count must be at most {len(ids)}, the number of ordinary tokens "
            f"in {tokenizer.name}, not {count}"
        )
    return sorted(random_stream(seed, "logit_bias").permutation(ids)[:count].tolist())


def _read_bias(path: Path) -> dict[int, float]:
    try:
        with open_text(path) as stream:
            text = stream.read(MAX_LINE_BYTES + 1)
        entries = {} if len(text) > MAX_LINE_BYTES else decode_json(msgspec.json.Decoder(dict), text, path)
    except UserError as error:
        raise UserError(f'sampling.logit_bias_file must be JSON such as {{"260": -100}}. {error}') from None
    if len(text) > MAX_LINE_BYTES or len(entries) > MAX_BIAS_ENTRIES:
        raise UserError(
            f"sampling.logit_bias_file is past the limit of {MAX_BIAS_ENTRIES:,} entries or 64 MiB"
        )
    return validated_bias("sampling.logit_bias_file", entries)
