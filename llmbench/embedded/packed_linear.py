"""Faster float32 linear layers on x86 CPUs.

A decode step is bound by reading the weights. Models are published in 16 bits, so their weights can be held
as float16 and widened in registers, with all arithmetic in float32. FBGEMM's kernel does so, and takes about
as long for six rows as for one, which is what makes batching and speculation pay.
"""

import torch
from torch import Tensor, nn


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        self._packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
        self._kernel = torch.ops.quantized.linear_dynamic_fp16.op  # without the slow Python wrapper

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self._kernel(inputs, self._packed)
        return outputs


def pack_linear_layers(root: nn.Module) -> None:
    """Replace each float32 CPU layer whose weights float16 holds to within float32's own rounding error."""
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not has_avx:
        return
    for name in [name for name, module in root.named_modules() if isinstance(module, nn.Linear)]:
        linear = root.get_submodule(name)
        if isinstance(linear, nn.Linear) and _fits_float16(linear.weight):
            root.set_submodule(name, PackedLinear(linear))


def _fits_float16(weight: Tensor) -> bool:
    if weight.dtype != torch.float32 or not weight.is_cpu:
        return False
    return bool(weight.half().float().sub_(weight).norm() <= weight.norm() * 2**-24)
