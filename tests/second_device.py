"""A device named `other` that computes on the CPU, and is as strict as CUDA about where tensors are.

`python -m tests.second_device` runs the Python code on its standard input with it. PyTorch takes one such
device for the life of a process.
"""

import sys

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_CROSSING = {aten.copy_.default, aten._to_copy.default}
_TAKING_CPU_INDICES = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}


class Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {
            "strides": values.stride(),
            "storage_offset": values.storage_offset(),
            "dtype": values.dtype,
        }
        wrapper = torch.Tensor._make_wrapper_subclass(cls, values.shape, device="other:0", **layout)
        wrapper.values_on_cpu = values
        return wrapper

    def __repr__(self):
        return f"Elsewhere({self.values_on_cpu})"

    def tolist(self):
        return self.values_on_cpu.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        checked = [args[0], *args[2:]] if operator in _TAKING_CPU_INDICES else [args, kwargs]
        strays = [
            leaf for leaf in tree_leaves(checked) if torch.is_tensor(leaf) and leaf.is_cpu and leaf.dim()
        ]
        if strays and operator not in _CROSSING:
            raise RuntimeError(f"{operator} was given tensors on two devices")
        if operator is aten.convolution_overrideable.default:
            operator = aten.convolution.default
        result = operator(*tree_map(on_cpu, args), **tree_map(on_cpu, kwargs))
        if operator is aten.copy_.default:
            return args[0]
        if kwargs.get("device") == torch.device("cpu"):
            return result
        wrapped = tree_map(lambda leaf: cls(leaf) if torch.is_tensor(leaf) else leaf, result)
        return return_and_correct_aliasing(operator, args, kwargs, wrapped)


def on_cpu(leaf):
    if isinstance(leaf, torch.device):
        return torch.device("cpu")
    return leaf.values_on_cpu if isinstance(leaf, Elsewhere) else leaf


def install():
    backend_registration._setup_privateuseone_for_python_backend("other", Module())
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")

    def made_on_cpu(operator):
        return lambda *args, **kwargs: Elsewhere(operator(*args, **tree_map(on_cpu, kwargs)))

    def copy(source, target, non_blocking=False):
        on_cpu(target).copy_(on_cpu(source))
        return target

    for operator in (
        aten.empty.memory_format,
        aten.empty_strided.default,
        aten.arange.default,
        aten.arange.start,
        aten.arange.start_step,
    ):
        library.impl(operator, made_on_cpu(operator))
    library.impl("_copy_from", copy)
    return library


if __name__ == "__main__":
    kernels = install()
    exec(sys.stdin.read())
