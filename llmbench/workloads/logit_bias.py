"""The run's one logit bias, from its three sources."""

from pathlib import Path

import msgspec

from llmbench.config.sampling import MAX_BIAS_ENTRIES, SamplingConfig, validated_bias
from llmbench.core.errors import UserError
from llmbench.workloads.files import MAX_LINE_BYTES, decode_json, open_text
from llmbench.workloads.seeds import random_stream
from llmbench.workloads.tokenizer import Tokenizer


def resolve_logit_bias(sampling: SamplingConfig, tokenizer: Tokenizer | None, seed: int) -> dict[int, float]:
    """Merges the random bias, the file and the inline entries. A later source overrides an earlier one."""
    bias = dict.fromkeys(_random_ids(sampling.random_bias_count, tokenizer, seed), sampling.random_bias_value)
    from_file = _read(Path(sampling.logit_bias_file).expanduser()) if sampling.logit_bias_file else {}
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


def _read(path: Path) -> dict[int, float]:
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
