"""What a run stores about its policy, so that a later call can tell whether it has the same one."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from ...schema.description import describe_checkpoint
from ...schema.records import FileDescription, PolicyDescription
from ...schema.trees import is_tensor
from ...schema.values import to_numpy
from .interface import BatchedPolicy, Policy, function_of, policy_name


def describe_policy(policy: Policy, checkpoint: str | os.PathLike[str] | None = None) -> PolicyDescription:
    """`checkpoint` is by default the file that the policy was loaded from."""
    loaded_from = getattr(policy, "_checkpoint", None)  # A user's wrapper may pass on a loaded policy's attributes.
    if checkpoint is None and isinstance(loaded_from, str | os.PathLike):
        checkpoint = loaded_from
    path, sha256 = describe_checkpoint(checkpoint)
    description = PolicyDescription(policy=policy_name(policy), checkpoint=path, checkpoint_sha256=sha256)
    by_agent = {str(agent): own for agent, own in policy.items()} if isinstance(policy, Mapping) else {"": policy}
    facts = {agent: own._policy_facts() for agent, own in by_agent.items() if isinstance(own, BatchedPolicy)}
    if any(facts.values()):
        description["policy_facts"] = facts
    if isinstance(policy, BatchedPolicy) and (options := policy._options()):
        description["policy_options"] = options
    digest, is_empty = xxhash.xxh3_128(), True
    for agent in sorted(by_agent):
        for piece in _pieces(by_agent[agent], has_checkpoint=path is not None):
            digest.update(piece)
            is_empty = False
    description["policy_digest"] = None if is_empty else digest.hexdigest()
    return description


def describe_function(function: Callable[..., Any]) -> PolicyDescription:
    """For `add_columns`. Two lambdas have one name, so the digest also covers the code and the values that it names."""
    digest, code = xxhash.xxh3_128(b"".join(_pieces(function, has_checkpoint=False))), function
    while isinstance(code, functools.partial):
        code = code.func
    if inspect.isfunction(code := getattr(code, "__func__", code)):
        named = inspect.getclosurevars(code)
        for piece in _bytes_of([code.__code__, code.__defaults__, code.__kwdefaults__, named.nonlocals, named.globals]):
            digest.update(piece)
    name = f"add_columns({policy_name(function)})"
    return PolicyDescription(policy=name, checkpoint=None, checkpoint_sha256=None, policy_digest=digest.hexdigest())


def policy_change(before: PolicyDescription | FileDescription, now: PolicyDescription | FileDescription) -> str | None:
    """How a policy differs from a stored one, or None. What the stored description lacks is not compared."""
    if before["policy"] != now["policy"]:
        return f"the policy was {before['policy']!r} and is now {now['policy']!r}"
    if before["checkpoint_sha256"] not in (None, now["checkpoint_sha256"]):
        other = f"{now['checkpoint']}, with other contents" if now["checkpoint"] else "left out"
        return f"the checkpoint was {before['checkpoint']} and is now {other}"
    if "policy_digest" in before and before["policy_digest"] != now.get("policy_digest"):
        return f"the policy {now['policy']!r} has other weights or options"
    return None


def _pieces(policy: Any, has_checkpoint: bool) -> Iterator[bytes]:
    """The bytes of the options that a policy's name leaves out, and of the weights of its torch modules.

    A checkpoint stands for the modules that an object holds, since some of them, such as a critic, may not be loaded.
    """
    if isinstance(policy, BatchedPolicy):
        yield from _bytes_of(policy._contents())
    function = function_of(policy)
    while isinstance(function, functools.partial):
        yield from _bytes_of([function.args, {key: one for key, one in function.keywords.items() if key != "device"}])
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    if function is not policy and isinstance(owner, BatchedPolicy):
        yield from _pieces(owner, has_checkpoint)
    elif _is_module(owner):
        yield from _bytes_of(owner)
    elif not has_checkpoint:
        held = filter(_is_module, getattr(owner, "__dict__", {}).values())
        yield from _bytes_of([list(one.parameters()) if hasattr(type(owner), "reset") else one for one in held])


def _is_module(value: object) -> bool:
    return hasattr(type(value), "named_buffers") and hasattr(type(value), "state_dict")


def _bytes_of(value: Any, parents: tuple[int, ...] = ()) -> Iterator[bytes]:
    """Numbers, text, paths, arrays and weights count. Other objects, which may hold state, do not."""
    if _is_module(value):  # The buffers of a module that has `reset` may be its memory.
        with_memory = (one for one in value.named_modules() if hasattr(one[1], "reset"))
        memory = {key for name, one in with_memory for key, _ in one.named_buffers(name, recurse=False)}
        yield from _bytes_of([tensor for key, tensor in value.state_dict().items() if key not in memory])
    elif is_tensor(value):
        import torch

        if not (torch.nn.parameter.is_lazy(value) or value.is_meta):
            dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
            yield to_numpy(dense).tobytes()
    elif isinstance(value, np.ndarray) and value.dtype != object:
        yield value.tobytes()
    elif isinstance(value, Mapping | list | tuple) and id(value) not in parents:
        for item in sorted(value.items(), key=lambda item: str(item[0])) if isinstance(value, Mapping) else value:
            yield from _bytes_of(item, (*parents, id(value)))
    elif inspect.iscode(value):
        yield from _bytes_of([value.co_code.hex(), value.co_names, value.co_consts])
    elif isinstance(value, int | float | str | np.generic | os.PathLike):
        yield f"{value!s};".encode(errors="replace")
