"""Converts a BERT encoder and a SmolVLM vision model to GGUF, for the tests of llama.cpp's other APIs.

python -m tests.endpoints.gguf_models MODEL FOLDER
"""

import sys
from pathlib import Path

import gguf
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download

from tests.gguf_convert import _finish, _interleave, _read_json

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
BF16 = gguf.GGMLQuantizationType.BF16
HEAD_NAMES = {"pooler.dense": "cls", "classifier": "cls.output"}


def convert(model, folder):
    if "vision_config" in _read_json(model, "config.json"):
        convert_vision(model, folder / "model.gguf", folder / "mmproj.gguf")
    else:
        convert_bert(model, folder / "model.gguf")


def convert_bert(model, out):
    config, vocab = _read_json(model, "config.json"), _read_json(model, "tokenizer.json")["model"]["vocab"]
    ranks = config["architectures"] == ["BertForSequenceClassification"]
    writer = _writer(out, "bert", config)
    writer.add_layer_norm_eps(config["layer_norm_eps"])
    writer.add_causal_attention(False)
    writer.add_pooling_type(gguf.PoolingType.RANK if ranks else gguf.PoolingType.MEAN)
    writer.add_token_type_count(config["type_vocab_size"])

    tokens = sorted(vocab, key=vocab.get)
    is_special = [token.startswith("[") and token.endswith("]") for token in tokens]
    writer.add_tokenizer_model("bert")
    if ranks:  # so that llama.cpp writes a pair as [CLS] query [SEP] document [SEP]
        writer.add_eos_token_id(vocab["[SEP]"])
        writer.add_add_eos_token(True)
        writer.add_add_sep_token(False)
    # WordPiece marks the inside of a word, and llama.cpp marks its start.
    marked = [token[2:] if token.startswith("##") else "\u2581" + token for token in tokens]
    writer.add_token_list([(tokens if special else marked)[at] for at, special in enumerate(is_special)])
    writer.add_token_types([gguf.TokenType.CONTROL if each else gguf.TokenType.NORMAL for each in is_special])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])
    for name, tensor in _read_weights(model):
        module, _, kind = name.removeprefix("bert.").rpartition(".")
        if ranks or module not in HEAD_NAMES:
            writer.add_tensor(f"{HEAD_NAMES.get(module) or names.get_name(module)}.{kind}", tensor)
    _finish(writer)


def convert_vision(model, out, projector_out):
    whole = _read_json(model, "config.json")
    text = _text_writer(model, whole["text_config"], out)
    projector = _projector_writer(whole, projector_out)
    text_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, whole["text_config"]["num_hidden_layers"])
    vision_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 64)
    for name, tensor in _read_weights(model):
        if "vision_model" in name or "connector" in name:
            projector.add_tensor(vision_names.get_name(name, (".weight", ".bias")), tensor)
        else:
            stored = _interleave(name, tensor, whole["text_config"])
            text.add_tensor(text_names.get_name(name.replace("text_model.", ""), (".weight",)), stored)
    _finish(text)
    _finish(projector)


def _writer(out, architecture, config):
    writer = gguf.GGUFWriter(out, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    return writer


def _text_writer(model, config, out):
    tokenizer, writer = _read_json(model, "tokenizer.json"), _writer(out, "llama", config)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    added = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    vocab, merges = tokenizer["model"]["vocab"] | added, tokenizer["model"]["merges"]
    tokens = sorted(vocab, key=vocab.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if each in added else gguf.TokenType.NORMAL for each in tokens]
    )
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])
    writer.add_eos_token_id(vocab["<end_of_utterance>"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_read_json(model, "chat_template.json")["chat_template"])
    return writer


def _projector_writer(whole, out):
    config, writer = whole["vision_config"], gguf.GGUFWriter(out, "clip")
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(whole["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(whole["scale_factor"])
    writer.add_vision_image_size(config["image_size"])
    # One tile for each image keeps a CPU run short.
    writer.add_vision_preproc_image_size(config["image_size"])
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config.get("intermediate_size", 3072))
    writer.add_vision_block_count(config.get("num_hidden_layers", 12))
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config.get("layer_norm_eps", 1e-6))
    writer.add_vision_image_mean([0.5] * 3)
    writer.add_vision_image_std([0.5] * 3)
    writer.add_vision_use_gelu(True)
    return writer


def _read_weights(model):
    for name, stored in safetensors.deserialize(
        Path(hf_hub_download(model, "model.safetensors")).read_bytes()
    ):
        if stored["dtype"] == "BF16":
            yield (
                name,
                gguf.dequantize(np.frombuffer(stored["data"], np.uint8), BF16).reshape(stored["shape"]),
            )
        elif stored["dtype"] == "F32":  # the others are position ids
            yield name, np.frombuffer(stored["data"], np.float32).reshape(stored["shape"])


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir(parents=True, exist_ok=True)
    convert(sys.argv[1], Path(sys.argv[2]))
