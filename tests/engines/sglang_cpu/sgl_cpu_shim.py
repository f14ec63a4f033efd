"""Lets SGLang import and run without its compiled kernels. `install.sh` has Python load it at the start.

The HTTP server, scheduler, radix cache, adapters, n-gram corpus and metrics stay SGLang's own. Seven compiled helpers
of speculation are replaced with torch, and the plain attention is taught to verify drafts.
"""

import ctypes
import importlib.machinery
import sys
import types

# PyPI's torchvision is built for CUDA. Only its Python half is imported, and a text model never calls it.
sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")


def assign_req_to_token_pool_cpu(rows, pool, starts, ends, locs, width):
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        pool[row, start:end] = locs[at : at + end - start].to(pool.dtype)
        at += end - start


def assign_extend_cache_locs_cpu(rows, pool, starts, ends, locs, width):
    at = 0
    for row, start, end in zip(rows.tolist(), starts.tolist(), ends.tolist(), strict=False):
        locs[at : at + end - start] = pool[row, start:end]
        at += end - start


def fill_bonus_tokens_cpu(tokens, lengths, bonus, stride):
    for i, length in enumerate(lengths.tolist()):
        bonus[i] = tokens.flatten()[i * stride + length - 1]


def fill_accept_out_cache_loc_cpu(index, locs, accepted):
    kept = index.flatten()[index.flatten() > -1].long()
    accepted[: len(kept)] = locs[kept]


def copy_all_layer_kv_cache_cpu(pointers, strides, targets, sources):
    moves = [(t, s) for t, s in zip(targets.tolist(), sources.tolist(), strict=False) if t != s]
    for base, stride in zip(pointers.tolist(), strides.tolist(), strict=False):
        rows = [ctypes.string_at(base + s * stride, stride) for _, s in moves]
        for (t, _), row in zip(moves, rows, strict=True):
            ctypes.memmove(base + t * stride, row, stride)


def reconstruct_indices_from_tree_mask(mask, lengths, positions, index, child, sibling, batch, n):
    for b, tree in enumerate(mask.view(batch, n, n).tolist()):
        above = [[j for j in range(i) if tree[i][j]] for i in range(n)]
        parent = [max(each, default=-1) for each in above]
        for i in range(n):
            at, later = b * n + i, range(i + 1, n)
            positions.view(-1)[at] = len(above[i]) + int(lengths[b])
            index.view(-1)[at] = at
            child.view(-1)[at] = next((k for k in later if i in above[k]), -1)
            sibling.view(-1)[at] = next((k for k in later if parent[k] == parent[i] >= 0), -1)


def verify_tree_greedy_cpu(
    predicts,
    accept_index,
    accept_token_num,
    candidates,
    retrive_index,
    retrive_next_token,
    retrive_next_sibling,
    target_predict,
):
    target = target_predict.flatten().tolist()
    for b in range(len(candidates)):
        last, count, node = int(retrive_index[b, 0]), 0, 0
        accept_index[b, 0] = last
        while count + 1 < accept_index.shape[1]:
            node = int(retrive_next_token[b, node])
            while node != -1 and int(candidates[b, node]) != target[last]:
                node = int(retrive_next_sibling[b, node])
            if node == -1:
                break
            predicts[last] = target[last]
            count, last = count + 1, int(retrive_index[b, node])
            accept_index[b, count] = last
        accept_token_num[b] = count
        predicts[last] = target[last]


def _kernel(name):
    """One of the functions above, or a stand-in that can be imported but fails if it is called."""
    if (name not in globals() and not name.endswith("_cpu")) or name.startswith("_"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not shimmed")

    return globals().get(name, missing)


def _teach_verify(module):
    """torch_native attention has no verify mode: attend to the prefix and to each node's ancestors."""
    import torch

    backend = module.TorchNativeAttnBackend
    extend, run = backend.forward_extend, backend._run_sdpa_forward_extend

    def forward_extend(self, q, k, v, layer, forward_batch, *args, **kwargs):
        self._tree = forward_batch.spec_info if forward_batch.forward_mode.is_target_verify() else None
        return extend(self, q, k, v, layer, forward_batch, *args, **kwargs)

    def run_extend(self, q, out, keys, values, pool, rows, lengths, *args, **kwargs):
        if self._tree is None:
            run(self, q, out, keys, values, pool, rows, lengths, *args, **kwargs)
            return
        n = self._tree.draft_token_num
        for b, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=False)):
            slots, own = pool[row, : length + n], slice(b * n, b * n + n)
            tree = self._tree.custom_mask.view(-1, n, n)[b]
            mask = torch.cat([torch.ones(n, length, dtype=torch.bool), tree.bool()], 1)
            heads_first = [x.movedim(0, 1)[None] for x in (q[own], keys[slots], values[slots])]
            out[own] = module.scaled_dot_product_attention(
                *heads_first, attn_mask=mask, scale=kwargs["scaling"], enable_gqa=True
            )[0].movedim(1, 0)

    backend.forward_extend, backend._run_sdpa_forward_extend = forward_extend, run_extend


def _unpin(module):
    """The LoRA code asks for pinned memory, which needs an accelerator."""
    import torch

    def unpinned(make):
        return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)

    for name in ("tensor", "zeros", "ones", "empty", "full", "arange"):
        setattr(torch, name, unpinned(getattr(torch, name)))
    torch.Tensor.pin_memory = lambda self: self


def _add_murmur(module):
    """The hash behind seeded sampling, as in SGLang's Triton kernel."""
    import numpy as np
    import torch

    def rotl(x, r):
        return (x << np.uint32(r)) | (x >> np.uint32(32 - r))

    def murmur_hash32(seeds, positions, columns):
        seeds = seeds.numpy().astype(np.uint64)[:, None]
        h = np.zeros((1, 1), np.uint32)
        for k in (seeds, seeds >> np.uint64(32), positions.numpy()[:, None], columns.numpy()[None]):
            k = rotl(k.astype(np.uint32) * np.uint32(0xCC9E2D51), 15) * np.uint32(0x1B873593)
            h = rotl(h ^ k, 13) * np.uint32(5) + np.uint32(0xE6546B64)
        h ^= 16
        h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
        h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
        return torch.from_numpy(h ^ h >> 16)

    module.murmur_hash32 = murmur_hash32


PATCHES = {
    "sglang.kernels.ops.sampling.murmur_hash": _add_murmur,
    "sglang.srt.layers.attention.torch_native_backend": _teach_verify,
    "sglang.srt.lora.backend.torch_backend": _unpin,
}


class _Finder:
    def find_spec(self, name, path, target=None):
        if name in ("sgl_kernel", "sgl_kernel.speculative", "sgl_kernel.mamba"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        if name in PATCHES:
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), PATCHES[name](module))
            return spec
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = _kernel


sys.meta_path.insert(0, _Finder())
