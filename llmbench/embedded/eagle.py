"""EAGLE-1: a small head that predicts the target's next hidden state, which the target's LM head reads."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModel

from llmbench.embedded.attention import RAGGED_ATTENTION, KVCache, RaggedBatch, Span
from llmbench.embedded.checkpoints import read_tensors, require_file
from llmbench.embedded.drafters import Drafter, last_rows
from llmbench.embedded.model import CacheLayout, Model, read_config
from llmbench.embedded.options import StartupError
from llmbench.embedded.packed_linear import pack_linear_layers
from llmbench.embedded.sequence import Sequence


class EagleHead(nn.Module):
    """Predicts the hidden state at t+1 from the hidden state at t and the embedding of token t+1."""

    def __init__(self, config: Any, attention: str, fc_bias: bool = False) -> None:
        super().__init__()
        config = copy.deepcopy(config)
        config.vocab_size, config.pad_token_id = 1, None  # the embeddings come from outside
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=fc_bias)
        self.decoder = AutoModel.from_config(config, attn_implementation=attention, dtype=torch.float32)  # type: ignore[no-untyped-call]
        self.decoder.embed_tokens = None
        self.decoder.layers[0].input_layernorm = nn.Identity()
        self.decoder.norm = nn.Identity()

    def forward(self, embeddings: Tensor, hidden: Tensor, **attention: Any) -> Tensor:
        inputs = self.fc(torch.cat((embeddings, hidden), -1))
        predicted: Tensor = self.decoder(inputs_embeds=inputs, use_cache=False, **attention).last_hidden_state
        return predicted

    def checkpoint(self) -> dict[str, Tensor]:
        """The weights, under the names that published heads use."""
        return {name.removeprefix("decoder."): tensor for name, tensor in self.state_dict().items()}

    def load_checkpoint(self, tensors: dict[str, Tensor]) -> None:
        own = self.checkpoint()
        if odd := own.keys() ^ tensors.keys():
            name = min(odd)
            raise StartupError(f"it is not an EAGLE-1 head: it {'lacks' if name in own else 'holds'} {name}")
        self.load_state_dict({k if k.startswith("fc.") else f"decoder.{k}": v for k, v in tensors.items()})


class EagleDrafter(Drafter):
    def __init__(self, num_tokens: int, source: str, target: Model) -> None:
        super().__init__(num_tokens)
        config = read_config(source)
        for key in ("hidden_size", "vocab_size"):
            found, needed = getattr(config, key), getattr(target.config, key)
            if found != needed:
                raise StartupError(f"it was made for another model: its {key} is {found}, not {needed}")
        stored = read_tensors(require_file(source, "model.safetensors", "pytorch_model.bin"))
        if any(name == "d2t" or name.startswith("midlayer.") for name in stored):
            raise StartupError("it is an EAGLE-3 head, which needs an external engine such as vLLM or SGLang")
        tensors = {
            name.removeprefix("model."): tensor
            for name, tensor in stored.items()
            if not name.endswith(("inv_freq", "lm_head.weight"))
        }
        self._embed = target.module.get_input_embeddings()
        if (table := tensors.pop("embed_tokens.weight", None)) is not None:
            self._embed = nn.Embedding(*table.shape, _weight=table.to(target.device, target.dtype))  # type: ignore[misc]
        self._head = EagleHead(config, RAGGED_ATTENTION, fc_bias="fc.bias" in tensors)
        self._head.load_checkpoint(tensors)
        self._head.requires_grad_(False).eval().to(target.device)
        for weight in self._head.parameters():  # not the buffers: RoPE's frequencies stay in float32
            weight.data = weight.data.to(target.dtype)
        pack_linear_layers(self._head)
        self._lm_head = target.module.get_output_embeddings()
        self._layout = CacheLayout(config, target.device, target.dtype)
        self.cache_bytes_per_token = self._layout.bytes_per_token
        self._caches: dict[Sequence, KVCache] = {}
        self._unread: dict[Sequence, Tensor] = {}

    def observe(self, seq: Sequence, hidden: Tensor) -> None:
        if seq not in self._caches:
            self._caches[seq] = self._layout.new_cache(seq.max_len)
        self._unread[seq] = hidden

    def propose(self, sequences: list[Sequence]) -> None:
        # The first pass reads the target's true states, over what the head had guessed at those positions.
        states, self._unread = self._unread, {}
        while states:
            predicted = self._advance(states)
            tokens = self._lm_head(predicted).argmax(-1).tolist()
            guesses = zip(states, tokens, predicted[:, None], strict=True)
            states = {}
            for seq, token, state in guesses:
                if self.room(seq):
                    seq.extend_draft(token)
                if self.room(seq):
                    states[seq] = state

    def release(self, seq: Sequence) -> None:
        self._caches.pop(seq, None)
        self._unread.pop(seq, None)

    def _advance(self, states: dict[Sequence, Tensor]) -> Tensor:
        tokens, spans = [], []
        for seq, hidden in states.items():
            stop = seq.computed + seq.drafted
            start = stop - len(hidden)
            tokens += seq.tokens[start + 1 : stop + 1].tolist()  # each state meets the token after it
            spans.append(Span(self._caches[seq], start, stop))
        batch = RaggedBatch(spans)
        hidden = torch.cat(list(states.values()))[None]
        embeddings = self._embed(torch.tensor([tokens], device=hidden.device))
        predicted: Tensor = self._head(embeddings, hidden, position_ids=batch.positions, ragged_batch=batch)
        return predicted[0, last_rows(spans)]
