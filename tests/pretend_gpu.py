"""A CUDA device for machines without one, so that the code for GPUs runs in CI, on real values.

Its tensors are CPU tensors whose storage is marked. They obey the rules that break code on a real GPU: they do not
become NumPy arrays, mix with CPU tensors or get pinned, and a copy to the CPU that does not block is wrong until
something has waited for it. Each wait gives the warning of `torch.cuda.set_sync_debug_mode`.
"""

import contextlib
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
WAITED = "called a synchronizing CUDA operation"
READS_A_VALUE = {"item", "tolist", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
MAKES_A_TENSOR = {"empty", "zeros", "ones", "full", "arange", "tensor", "as_tensor", "rand", "randn", "randint", "eye"}


def is_marked(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "on_pretend_gpu")


def marked(result):
    with torch._C.DisableTorchFunction():
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().on_pretend_gpu = True
    return result


def names_cuda(place):
    return is_marked(place) or (isinstance(place, str | torch.device) and str(place).startswith("cuda"))


class Device:
    def __init__(self):
        self.default, self.sync_debug_mode, self.copies = None, "default", []

    def finish_copies(self, *_):
        with torch._C.DisableTorchFunction(), torch.inference_mode():
            while self.copies:
                target, values = self.copies.pop(0)
                target.copy_(values)

    def wait(self):
        self.finish_copies()
        if self.sync_debug_mode == "warn":
            warnings.warn(WAITED, stacklevel=1)

    def moved(self, name, tensor, *arguments, non_blocking=False, **options):
        given = [*arguments, *options.values()]
        places = [one for one in given if isinstance(one, str | torch.device | torch.Tensor)]
        to_cuda = name == "cuda" or (name == "to" and names_cuda([*places, tensor][0]))
        dtypes = [getattr(one, "dtype", one) for one in given if isinstance(one, torch.dtype | torch.Tensor)]
        crosses = to_cuda != is_marked(tensor)
        result = tensor.to([*dtypes, tensor.dtype][0], copy=crosses)
        if crosses and not (non_blocking or any(one is True for one in arguments)):
            self.wait()
        elif crosses and not to_cuda:
            self.copies.append((result, result.clone()))
            result.fill_(1)
        return marked(result) if to_cuda else result


class Mode(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__" and is_marked(args[0]):
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            return answers.get(function.__self__.__name__) if function.__self__.__name__ in answers else function(*args)
        if name in ("to", "cpu", "cuda"):
            return self.device.moved(name, *args, **kwargs)
        if name in MAKES_A_TENSOR and kwargs.get("device") is None and self.device.default:
            kwargs["device"] = self.device.default
        is_made_there = names_cuda(kwargs.get("device")) and name != "_parse_to"
        if kwargs.pop("pin_memory", False) and is_made_there:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        if is_made_there:
            result = function(*args, **kwargs | {"device": "cpu"})
            return marked(result.clone() if name.startswith("as") and not is_marked(args[0]) else result)
        tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        on_host = [one for one in tensors if not is_marked(one)]
        if len(on_host) == len(tensors) or name in ("__set__", "_has_compatible_shallow_copy_type"):
            return function(*args, **kwargs)
        if name == "numpy" and kwargs.get("force"):
            return self.device.moved("cpu", args[0].detach()).numpy()
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in READS_A_VALUE or (name == "copy_" and on_host):
            self.device.wait()
        elif any(one.ndim for one in on_host) and not (name in ("__getitem__", "__setitem__") and is_marked(args[0])):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device, but found cuda:0 and cpu")
        result = function(*args, **kwargs)
        return result if name == "copy_" or kwargs.get("device") is not None else marked(result)


class AnyGenerator(type):
    """`torch.Generator` for any device, as the CPU's."""

    real = torch.Generator

    def __call__(cls, device="cpu"):
        return cls.real("cpu")

    def __instancecheck__(cls, value):
        return isinstance(value, cls.real)


@contextlib.contextmanager
def installed():
    device, run_thread = Device(), threading.Thread.run

    def run_in_mode(thread):
        with Mode(device):
            run_thread(thread)

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(synchronize=device.finish_copies))
    with pytest.MonkeyPatch.context() as patch, Mode(device):
        patch.setattr(threading.Thread, "run", run_in_mode)
        patch.setattr(torch, "Generator", AnyGenerator("Generator", (), {}))
        patch.setattr(torch, "set_default_device", lambda name: setattr(device, "default", name))
        patch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(device, "sync_debug_mode", mode))
        patch.setattr(torch.cuda, "current_stream", lambda device=None: stream)
        patch.setattr(torch.cuda, "synchronize", device.finish_copies)
        patch.setattr(torch.cuda, "get_rng_state", lambda device=None: torch.get_rng_state())
        patch.setattr(torch.cuda, "set_rng_state", lambda state, device=None: torch.set_rng_state(state))
        yield


@contextlib.contextmanager
def counting_waits():
    """Yields a list, which afterwards has an item for each time that the CPU waited for the GPU, real or not."""
    waits = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits += [warning for warning in caught if WAITED in str(warning.message)]
