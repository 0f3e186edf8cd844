"""The products of linear layers in fp8, through torchao: which layers gain, where they can run, and their forward.

No module is replaced. A layer's `forward` is shadowed while the policy is on, so its weights, their names and their
updates are those of the bf16 policy.
"""

import re
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from prectrain.base.errors import PrectrainError
from prectrain.base.extras import import_extra
from prectrain.base.modules import forward_of
from prectrain.base.torch_internals import no_torch_function
from prectrain.precision.calls import autocast

_ALIGNMENT = 16  # of both dimensions, for the tensor cores
# Below these, casting and scaling cost more than the product gains. They follow torchao's filter for an H100.
_LEAST_WIDTH, _WIDE_INPUT = 1024, 4096


def is_native(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


def is_emulated(device: torch.device, emulate: str) -> bool:
    """Return whether fp8 is emulated on `device`, or raise if it can run neither way."""
    emulated = emulate == "always" or (device.type == "cpu" and emulate == "auto")
    if device.type == "mps" or not (emulated or is_native(device)):
        raise PrectrainError(
            f"{device} cannot compute in fp8, which needs a CUDA GPU of compute capability 8.9 or newer (Ada, Hopper). "
            "Use precision=bf16-amp or bf16-pure, or try fp8's numbers with device=cpu and precision.emulate=auto."
        )
    import_extra("torchao", "fp8")
    return emulated


def heads(root: nn.Module) -> set[nn.Module]:
    """Return the linear layers that give a model's output, where rounding is not averaged out by any later layer."""
    linears = {name: module for name, module in root.named_modules() if isinstance(module, nn.Linear)}
    tables = {module.weight for module in root.modules() if isinstance(module, nn.Embedding)}
    found: set[nn.Module] = {module for module in linears.values() if module.weight in tables}
    found |= {module for name, module in linears.items() if re.search(r"(^|\.)(\w*_)?(head|classifier)$", name)}
    places = Counter(re.sub(r"\d+\.", "", name) for name in linears)
    if linears and places[re.sub(r"\d+\.", "", last := list(linears)[-1])] == 1:  # else it ends one of many blocks
        found.add(linears[last])
    return found


def why_not(layer: nn.Linear) -> str | None:
    """Say why `layer` cannot run in fp8, if it cannot."""
    if type(layer) is nn.modules.linear.NonDynamicallyQuantizableLinear:
        return "MultiheadAttention does not call it"
    if forward_of(layer) is not nn.Linear.forward or "forward" in vars(layer):
        return "has a forward of its own"
    if not layer.in_features or layer.in_features % _ALIGNMENT or layer.out_features % _ALIGNMENT:
        return f"{layer.in_features} x {layer.out_features} is not in multiples of {_ALIGNMENT}"
    return None


def gains(layer: nn.Linear) -> bool:
    inputs, outputs = layer.in_features, layer.out_features
    return min(inputs, outputs) >= _LEAST_WIDTH and (outputs > _LEAST_WIDTH or inputs > _WIDE_INPUT)


def linear_forward(emulated: bool) -> Callable[[nn.Linear, Tensor], Tensor]:
    """Return a `forward` with torchao's default recipe: one dynamic scale a tensor, and e5m2 for gradients."""
    from torchao.float8 import Float8LinearConfig
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    config = Float8LinearConfig(emulate=emulated, pad_inner_dim=True)  # the padding is for any number of rows
    products = Float8Linear(1, 1, config=config, device="meta").linear_mm_config

    def forward(self: nn.Linear, input: Tensor) -> Tensor:
        if not input.numel():  # it has no largest value to scale by
            return nn.Linear.forward(self, input)
        # These casts are no part of the user's program, so no rule may see them.
        with no_torch_function(), autocast(input.device.type, torch.float32):
            half = input.to(torch.bfloat16)
            output: Tensor = matmul_with_hp_or_float8_args.apply(half, self.weight.t(), products, config)
            # The product is a view, which autograd would not let an in-place activation change.
            return output.clone() if self.bias is None else output + self.bias.to(output.dtype)

    return forward
