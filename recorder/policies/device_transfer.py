"""Moves batches between NumPy, torch and JAX, and to and from a GPU in one copy each way.

The host buffers are in pinned memory. torch caches them, and reuses one only after its copy has finished.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schema.errors import Error
from ...schema.trees import Tree, arrays_of, is_jax_array, is_tensor, map_arrays
from ...schema.values import to_numpy

if TYPE_CHECKING:
    import torch
    from torch.types import Device

_ALIGNMENT = 64  # In bytes. Kernels need a tensor to start on a multiple of its item size, and prefer wider alignment.


def resolve_device(device: "Device") -> "torch.device":
    """Resolve a device, or raise if torch cannot allocate on it."""
    import torch

    try:
        return torch.empty(0, device=device).device  # This also resolves "cuda" to its index.
    except (RuntimeError, AssertionError, TypeError) as error:
        raise Error(f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}") from None


def copy_to_device(arrays: Sequence[np.ndarray], device: "torch.device") -> list["torch.Tensor"]:
    """The arrays as tensors on a device, with their dtypes unchanged. It does not wait for the copy."""
    import torch

    starts = np.cumsum([0, *(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]).tolist()
    host = torch.empty(starts[-1], dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    dtypes = []
    for array, start in zip(arrays, starts, strict=False):
        view_on_host = host.numpy()[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
        view_on_host[...] = array
        dtypes.append(torch.from_numpy(view_on_host).dtype)
    on_device = host.to(device, non_blocking=True)
    return [
        on_device[start : start + array.nbytes].view(dtype).reshape(array.shape)
        for array, dtype, start in zip(arrays, dtypes, starts, strict=False)
    ]


def to_tensors(batch: Tree, device: "torch.device | str", dtype: "torch.dtype | None" = None) -> Tree:
    """A batch's arrays of numbers as tensors on a device. They may share memory with the originals."""
    import torch

    device = torch.device(device)

    def from_jax(value: Any) -> Any:
        if not is_jax_array(value):
            return value
        return torch.utils.dlpack.from_dlpack(value) if device.type == "cuda" and _is_on_gpu(value) else np.array(value)

    def tensor(value: Any) -> Any:
        if _is_numeric(value := from_jax(value)):  # torch takes neither negative strides nor read-only memory.
            value = torch.from_numpy(value if value.flags.c_contiguous and value.flags.writeable else value.copy())
        return value.detach().to(device, dtype) if isinstance(value, torch.Tensor) else value

    if device.type == "cuda":
        batch = map_arrays(from_jax, batch)
        if on_host := [part for part in arrays_of(batch) if _is_numeric(part)]:
            sent = iter(copy_to_device(on_host, device))
            batch = map_arrays(lambda value: next(sent) if _is_numeric(value) else value, batch)
    return map_arrays(tensor, batch)


def as_kind_of(batch: Tree, example: Any) -> Tree:
    """A batch as arrays of the same library as `example`, and on the same device."""
    if is_tensor(example):
        return to_tensors(batch, example.device)
    if not is_jax_array(example):
        return to_host(batch)
    import jax.numpy as jnp

    def jax_array(value: Any) -> Any:
        if is_jax_array(value):
            return value
        if getattr(value, "is_cuda", False) and _is_on_gpu(example):
            return jnp.from_dlpack(value.detach().contiguous())
        return jnp.array(to_numpy(value))

    return map_arrays(jax_array, batch)


def to_host(batch: Tree) -> Tree:
    """A batch's tensors and other array-likes as NumPy arrays. Those on a GPU come back in one copy."""
    if type(batch) is np.ndarray:
        return batch
    on_gpu: list[torch.Tensor] = []

    def unless_on_gpu(value: Any) -> Any:
        if not getattr(value, "is_cuda", False):
            return to_numpy(value)
        on_gpu.append(value)
        return value

    batch = map_arrays(unless_on_gpu, batch)
    if not on_gpu:
        return batch
    on_host = iter(copy_to_host(on_gpu))
    return map_arrays(lambda value: to_numpy(next(on_host)) if getattr(value, "is_cuda", False) else value, batch)


def copy_to_host(tensors: Sequence["torch.Tensor"]) -> list["torch.Tensor"]:
    """Copy tensors to host memory, waiting once for them all."""
    import torch

    device = tensors[0].device
    parts = [tensor.detach().to(device).clone(memory_format=torch.contiguous_format) for tensor in tensors]
    joined = torch.cat([part.view(-1).view(torch.uint8) for part in parts])
    host = torch.empty(len(joined), dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda").copy_(joined)
    pieces = host.split([part.nbytes for part in parts])
    return [piece.clone().view(part.dtype).reshape(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def _is_numeric(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _is_on_gpu(jax_array: Any) -> bool:
    """Whether a JAX array lies whole on one GPU, so that torch can share it."""
    return [device.platform for device in jax_array.devices()] == ["gpu"]
