"""Converts SmolLM2 and its PEFT adapters to GGUF, for the tests against llama.cpp.

The weights are float32, since conda-forge's CPU build converts float16 in software, which is slow.

python tests/gguf_convert.py MODEL OUT.gguf [--adapter PEFT_FOLDER]
"""

import argparse
import json
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download


def convert_model(model, out):
    config, tokenizer = _read_json(model, "config.json"), _read_json(model, "tokenizer.json")
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(model.rpartition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    vocab, merges = tokenizer["model"]["vocab"], tokenizer["model"]["merges"]
    special = {token["id"] for token in tokenizer["added_tokens"] if token["special"]}
    kinds = [
        gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in range(len(vocab))
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocab, key=vocab.get))
    writer.add_token_types(kinds)
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(model, "tokenizer_config.json")["chat_template"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _read_tensors(hf_hub_download(model, "model.safetensors")):
        stored = _interleave(name, tensor, config)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    _finish(writer)


def convert_adapter(model, folder, out):
    config = _read_json(model, "config.json")
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32(
        "adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"]
    )
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _read_tensors(folder / "adapter_model.safetensors"):
        module, matrix = name.removeprefix("base_model.model.").removesuffix(".weight").split(".lora_")
        stored = _interleave(name, tensor, config) if matrix == "B" else tensor
        writer.add_tensor(f"{names.get_name(module)}.weight.lora_{matrix.lower()}", stored)
    _finish(writer)


def _read_json(model, filename):
    return json.loads(Path(hf_hub_download(model, filename)).read_text())


def _read_tensors(path):
    """As float32. numpy has no bfloat16, which is a float32's upper half."""
    for name, stored in sorted(safetensors.deserialize(Path(path).read_bytes())):
        if stored["dtype"] == "BF16":
            values = (np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16).view(np.float32)
        else:
            values = np.frombuffer(stored["data"], {"F32": np.float32, "F16": np.float16}[stored["dtype"]])
        yield name, values.astype(np.float32).reshape(stored["shape"])


def _interleave(name, tensor, config):
    """transformers rotates the two halves of a head, and ggml rotates neighbouring pairs."""
    for module, heads in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
        if module in name:
            return tensor.reshape(config[heads], 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", help="a SmolLM2 model's Hugging Face name")
    parser.add_argument("out", type=Path)
    parser.add_argument("--adapter", type=Path, help="convert this PEFT folder, made for the model, instead")
    args = parser.parse_args()
    if args.adapter:
        convert_adapter(args.model, args.adapter, args.out)
    else:
        convert_model(args.model, args.out)
