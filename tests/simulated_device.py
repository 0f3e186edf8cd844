"""A pretend accelerator, "sim": real values on the CPU, but a tensor left behind is an error.

Importing this makes it the process's accelerator for good, so only subprocesses do. It rests on private
torch functions, and checks placement only, not CUDA's or MPS's kernel rules. Its graphs replay the dispatched
operations on the same memory, so they freeze Python as CUDA's do.
"""

from contextlib import contextmanager, nullcontext
from weakref import ref

import torch
from torch.utils import backend_registration

from prectrain.graphs.cuda import BACKENDS

aten = torch.ops.aten
COPIES = (aten.copy_.default, aten._to_copy.default)
ITEM, NONZERO = aten._local_scalar_dense.default, aten.nonzero.default
reads = []  # one entry for each time that the host waits for a value
launches = []  # one entry for each operation other than a view that Python starts, and for each replay
PLAIN = {int, float, bool, type(None), torch.dtype}
capturing = []  # the graph that is being captured, if any


class Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("sim", backend_module=Backend())
DEVICE = torch.device("sim", 0)


class SimTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        layout = inner.shape, inner.stride(), inner.storage_offset()
        tensor = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=inner.dtype, device=DEVICE)
        tensor.inner = inner
        return tensor

    def __repr__(self):
        return f"SimTensor({self.inner})"

    def tolist(self):
        return self.cpu().tolist()

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(parts, *_):
        return SimTensor(parts["inner"])

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return run(func, args, kwargs or {})


def tree_map(fn, value):
    """Apply `fn` to the tensors. Several times faster than torch's, and enough for an operation's arguments."""
    kind = type(value)
    if kind is tuple or isinstance(value, list):
        return kind([item if type(item) in PLAIN else tree_map(fn, item) for item in value])
    if kind is dict:
        return {key: tree_map(fn, item) for key, item in value.items()} if value else value
    return fn(value) if isinstance(value, torch.Tensor) else value


def tensors_in(value):
    leaves = []
    tree_map(leaves.append, value)
    return leaves


def unwrap(value):
    return value.inner if isinstance(value, SimTensor) else value


def by_value(value):
    """A kernel is given a CPU scalar's value, so a graph keeps that."""
    return value.clone() if type(value) is torch.Tensor else unwrap(value)


def run(func, args, kwargs):
    tensors = tensors_in([*args, *kwargs.values()])
    copies = func in COPIES
    if not copies and any(not isinstance(tensor, SimTensor) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{func}: expected all tensors to be on the same device, but found sim and cpu")
    to_cpu = kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cpu"
    if to_cpu or func is ITEM:
        reads.append(func)
    waits = to_cpu or func is ITEM or func is NONZERO
    if capturing and (waits or (copies and any(t.numel() and not isinstance(t, SimTensor) for t in tensors))):
        raise RuntimeError(f"{func}: operation not permitted when stream is capturing")
    on_cpu = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
    convert = by_value if capturing else unwrap
    result = launch(func, tree_map(convert, args), tree_map(convert, on_cpu))
    written = {id(unwrap(tensor)): tensor for tensor in tensors} if func._schema.is_mutable else {}

    def wrap(value):
        if id(value) in written:
            return written[id(value)]
        tensor = SimTensor(value)
        if func.is_view and isinstance(args[0], SimTensor) and aliases(value, args[0].inner):
            torch._functionalize_unsafe_set(tensor, args[0])  # so that it reports its base's storage
        return tensor

    return result if to_cpu else tree_map(wrap, result)


def aliases(tensor, base):
    return base.layout != torch.strided or tensor.untyped_storage() is base.untyped_storage()


def launch(func, args, kwargs):
    if func.is_view or torch.Tag.inplace_view in func.tags:
        result = func(*args, **kwargs)
        if all(aliases(tensor, args[0]) for tensor in tensors_in(result)):  # `to` and `reshape` may copy
            return result
    if capturing:
        return capturing[0].record(func, args, kwargs)
    launches.append(func)
    return func(*args, **kwargs)


class Graph:
    def __init__(self, pool):
        self.calls, self.before, self.made = [], {}, {}
        self.pool, self.index = pool, len(pool)
        pool.append(ref(self))

    def record(self, func, args, kwargs):
        """The operation has to run, for the shapes of its results. `undo` takes back what it writes."""
        for storage in (tensor.untyped_storage() for tensor in tensors_in((args, kwargs))):
            if storage not in self.made and storage not in self.before:
                self.before[storage] = storage.clone()
        frozen = tree_map(torch.Tensor.detach, (args, kwargs))
        result = func(*args, **kwargs)
        outputs = [tensor.detach() for tensor in tensors_in(result)]
        self.made |= {t.untyped_storage(): None for t in outputs if t.untyped_storage() not in self.before}
        self.calls.append((func, *frozen, outputs))
        return result

    def undo(self):
        for storage, saved in self.before.items():
            storage.copy_(saved)
        self.before = {}

    def replay(self):
        launches.append("replay")
        with torch.no_grad(), torch._C.DisableTorchFunction():
            # In a shared pool, later graphs keep their results where earlier ones have their intermediates.
            for later in filter(None, (graph() for graph in self.pool[self.index + 1 :])):
                for storage in later.made:
                    storage.fill_(0xFF)
            for func, args, kwargs, outputs in self.calls:
                for output, value in zip(outputs, tensors_in(func(*args, **kwargs)), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        output.copy_(value)


class Graphs:
    """In place of `CudaGraphs`."""

    def __init__(self, device):
        self.device, self.pool = device, []

    def side_stream(self):
        return nullcontext()

    def on_side_stream(self):
        return True

    def reporting_syncs(self, report):
        return nullcontext()

    def has_room(self):
        return True

    @contextmanager
    def capture(self):
        graph, random = Graph(self.pool), torch.get_rng_state()
        stock, torch.cuda.is_current_stream_capturing = torch.cuda.is_current_stream_capturing, lambda: True
        capturing.append(graph)
        try:
            yield graph
        finally:
            capturing.pop().undo()
            torch.cuda.is_current_stream_capturing = stock
            torch.set_rng_state(random)


BACKENDS["sim"] = Graphs
torch.accelerator.synchronize = lambda device=None: reads.append("synchronize")


def autocast_rule(op):
    def kernel(*args):
        dtype = torch.get_autocast_dtype("sim")
        with torch.autocast("sim", enabled=False):
            return op(*(a.to(dtype) if isinstance(a, SimTensor) and a.is_floating_point() else a for a in args))

    return kernel


def copy_from(source, destination, non_blocking=False):
    run(aten.copy_.default, (destination, source), {})
    return destination


kernels, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.arange.start_step, aten.arange.default):
    kernels.impl(factory, lambda *args, op=factory, **kwargs: run(op, args, kwargs), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for name in ("linear", "conv2d"):
    kernels.impl(name, autocast_rule(getattr(aten, name).default), "AutocastPrivateUse1")
