"""A pretend accelerator, "sim": real values on the CPU, but a tensor left behind is an error.

Importing this makes it the process's accelerator for good, so only subprocesses do. It rests on private
torch functions, and checks placement only, not CUDA's or MPS's kernel rules.
"""

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
reads = []  # one entry for each time that the host waits for a value


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=Backend())


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset(), "dtype": inner.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, device=torch.device("sim", 0), **layout
        )
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"SimTensor({self.inner})"

    def tolist(self):
        reads.append("tolist")
        return self.inner.tolist()

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return SimTensor(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def unwrap(value):
    return value.inner if isinstance(value, SimTensor) else value


def run(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    copies = func in (aten.copy_.default, aten._to_copy.default)
    if not copies and any(tensor.dim() and not isinstance(tensor, SimTensor) for tensor in tensors):
        raise RuntimeError(f"{func}: expected all tensors to be on the same device, but found sim and cpu")
    to_cpu = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if to_cpu or func is aten._local_scalar_dense.default:
        reads.append(func)
    on_cpu = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    result = func(*tree_map(unwrap, args), **tree_map(unwrap, on_cpu))
    written = {id(unwrap(tensor)): tensor for tensor in tensors} if func._schema.is_mutable else {}

    def wrap(value):
        return written.get(id(value), SimTensor(value)) if isinstance(value, torch.Tensor) else value

    return result if to_cpu else tree_map(wrap, result)


def autocast_rule(op):
    def kernel(*args):
        dtype = torch.get_autocast_dtype("sim")
        with torch.autocast("sim", enabled=False):
            return op(
                *(a.to(dtype) if isinstance(a, SimTensor) and a.is_floating_point() else a for a in args)
            )

    return kernel


def copy_from(source, destination, non_blocking=False):
    unwrap(destination).copy_(unwrap(source))
    return destination


kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for factory in (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.arange.start_step,
    aten.arange.default,
):
    kernels.impl(factory, lambda *args, op=factory, **kwargs: run(op, args, kwargs), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("linear", "conv2d"):
    kernels.impl(name, autocast_rule(getattr(aten, name).default), "AutocastPrivateUse1")
