"""Preprocesses observations as Stable-Baselines3's wrappers did in training, and checks that the spaces match."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from ....schema.errors import Error
from ...seats import Seat
from .archive import Archive
from .normalizer import Moments, Normalizer
from .pickles import PartKey, parts_of
from .zoo_config import ZooConfig

_FRAMES_KEY = "load_sb3 frames"  # The key of the frame stack in `context.memory`.


class _Transform(NamedTuple):
    """How training preprocessed one part of an observation. The network transposes an image itself if need be."""

    channels_first: bool  # Whether the channels were moved to the front before normalising.
    stack_axis: int | None  # The axis along which frames were stacked, if they were.


class Preprocessor:
    """Does the work of VecTransposeImage, VecNormalize and VecFrameStack on a batch of observations."""

    def __init__(self, archive: Archive, normalizer: Normalizer | None, config: ZooConfig) -> None:
        self._archive, self._normalizer = archive, normalizer
        self._trained_spaces = parts_of(archive.observation_space)
        self._wrappers = " and ".join(wrapper.name for wrapper in config.wrappers)
        self._frame_stack = config.frame_stack
        self.box_keys = [key for key, space in self._trained_spaces.items() if isinstance(space, spaces.Box)]
        self._moments: dict[PartKey, Moments] = {}  # Those that apply before frames are stacked.
        self._stack_moments: dict[PartKey, Moments] = {}  # And after.
        if normalizer is not None:
            stack = normalizer.frame_stack_for(archive)
            if stack is None:
                shapes = {key: mean.shape for key, (mean, _) in normalizer.moments.items()}
                raise Error(
                    f"the normaliser {normalizer.name} is for another environment than {archive.path}: its "
                    f"observations have the shape {shapes.get(None, shapes)}, and the model's are "
                    f"{_describe_space(archive.observation_space)}. Give the model's own with normalize=PATH."
                )
            self._frame_stack = max(self._frame_stack, stack)
            # Statistics of the whole stack show that VecNormalize lay outside VecFrameStack.
            if stack < self._frame_stack and all(
                mean.shape == self._trained_spaces[key].shape for key, (mean, _) in normalizer.moments.items()
            ):
                self._stack_moments = normalizer.moments
            else:
                self._moments = normalizer.moments

    def check(self, observation_space: spaces.Space[Any] | None, action_space: spaces.Space[Any] | None) -> None:
        """Raise if the model was trained on different spaces. A space is None if it is not known."""
        if observation_space is not None:
            given = parts_of(observation_space)
            if given.keys() != self._trained_spaces.keys() or not all(self._fits(*part) for part in given.items()):
                raise self._observation_mismatch(_describe_space(observation_space))
        trained = self._archive.action_space
        if action_space is not None and not _same_action_space(trained, action_space):
            raise Error(
                f"{self._archive.path} was trained for another environment: its actions are {trained}, "
                f"and this one takes {action_space}. {self._advice()}"
            )

    def __call__(self, observations: Any, seats: Sequence[Seat]) -> Any:
        given = dict(observations) if isinstance(observations, Mapping) else {None: observations}
        if not self._trained_spaces.keys() <= given.keys():
            raise self._observation_mismatch("arrays" if None in given else f"dicts of {list(given)}")
        inputs = {key: self._prepare(key, np.asarray(given[key]), seats) for key in self._trained_spaces}
        return inputs.get(None, inputs)

    def differentiable(
        self,
        varied: Mapping[PartKey, torch.Tensor],
        observation: Mapping[PartKey, np.ndarray],
        memory: Mapping[Any, Any],
    ) -> Any:
        """The network's input for variations of the observation that was just preprocessed, in torch operations.

        `varied` has a batch for each of `box_keys`. The other parts come from `observation`, a batch of one.
        """
        like = next(iter(varied.values()))
        inputs = {}
        for key, trained in self._trained_spaces.items():
            if key not in varied:
                inputs[key] = torch.as_tensor(observation[key].repeat(len(like), axis=0), device=like.device)
                continue
            batch = varied[key]
            transform = self._find_transform(key, tuple(batch.shape[1:]))
            assert transform is not None
            if transform.channels_first:
                batch = batch.permute(0, 3, 1, 2)
            batch = self._normalised(key, batch, self._moments)
            if transform.stack_axis is not None:
                earlier = [like.new_tensor(frame).expand_as(batch) for frame in memory[_FRAMES_KEY, key][:-1]]
                batch = torch.cat([*earlier, batch], dim=-1 if transform.stack_axis else 1)
            batch = self._normalised(key, batch, self._stack_moments)
            inputs[key] = batch if batch.shape[1:] == trained.shape else batch.permute(0, 3, 1, 2)
        return inputs.get(None, inputs)

    def _prepare(self, key: PartKey, batch: np.ndarray, seats: Sequence[Seat]) -> np.ndarray:
        transform = self._find_transform(key, batch.shape[1:]) if batch.ndim else None
        if transform is None and not seats and self._find_transform(key, batch.shape) is not None:
            raise Error(
                "the policy that load_sb3 returns takes a batch of observations, and this is a single one, or a batch "
                "from another environment. Give one a first axis, as in policy(observation[None]).action[0]."
            )
        if transform is None:
            raise self._observation_mismatch(f"a batch of shape {batch.shape}" + (f" for {key!r}" if key else ""))
        if transform.channels_first:
            batch = batch.transpose(0, 3, 1, 2)
        batch = self._normalised(key, batch, self._moments)
        if transform.stack_axis is not None:
            batch = self._stacked(key, batch, transform.stack_axis, seats)
        return self._normalised(key, batch, self._stack_moments)

    def _normalised(self, key: PartKey, batch: Any, moments: Mapping[PartKey, Moments]) -> Any:
        return self._normalizer.apply(key, batch) if self._normalizer is not None and key in moments else batch

    def _stacked(self, key: PartKey, batch: np.ndarray, axis: int, seats: Sequence[Seat]) -> np.ndarray:
        """Each row joined to its earlier frames. Those before the reset are zeros, as in VecFrameStack."""
        if not seats:
            raise Error(
                f"{self._archive.path} stacks {self._frame_stack} frames, so it can run only inside a recording."
            )
        stacks = []
        for frame, seat in zip(batch, seats, strict=True):
            earlier = seat.memory.get((_FRAMES_KEY, key)) or [np.zeros_like(frame)] * self._frame_stack
            frames = seat.memory[_FRAMES_KEY, key] = [*earlier[1:], frame.copy()]
            stacks.append(np.concatenate(frames, axis=axis))
        return np.array(stacks)

    def _find_transform(self, key: PartKey, shape: tuple[int, ...]) -> _Transform | None:
        """The preprocessing that turns this shape into the one that the network takes, or None if none does."""
        trained, channels_first = self._trained_spaces[key], False
        if key in self._moments and shape != self._moments[key].mean.shape:
            shape, channels_first = _channels_first(shape), True
            if shape != self._moments[key].mean.shape:
                return None
        if shape == trained.shape:
            return _Transform(channels_first, None)
        shape_by_axis: dict[int | None, tuple[int, ...]] = {None: shape}
        if self._frame_stack > 1 and shape:
            shape_by_axis[-1] = (*shape[:-1], shape[-1] * self._frame_stack)
            if len(shape) == 3:
                shape_by_axis[0] = (shape[0] * self._frame_stack, *shape[1:])
        for axis, result in shape_by_axis.items():
            if result == trained.shape or (_channels_first(result) == trained.shape and is_image_space(trained)):
                return _Transform(channels_first, axis)
        return None

    def _fits(self, key: PartKey, space: spaces.Space[Any]) -> bool:
        trained = self._trained_spaces[key]
        if not isinstance(trained, spaces.Box):
            return _same_discrete_space(trained, space)
        if not isinstance(space, spaces.Box) or self._find_transform(key, space.shape) is None:
            return False
        # Bounds are ignored, since they change between versions of an environment.
        # An image's dtype matters, because the network divides uint8 by 255 and leaves floats alone.
        is_image = len(space.shape) == 3 and key not in self._moments | self._stack_moments
        return not is_image or (space.dtype == np.uint8) == (trained.dtype == np.uint8)

    def _observation_mismatch(self, given: str) -> Error:
        trained = _describe_space(self._archive.observation_space)
        if self._frame_stack > 1:
            trained += f", stacked here from {self._frame_stack} single ones"
        return Error(
            f"{self._archive.path} was trained for another environment: its observations are {trained}, "
            f"and this one gives {given}. {self._advice()}"
        )

    def _advice(self) -> str:
        trained = self._archive.observation_space
        if trained.shape == (4, 84, 84) and not self._wrappers:
            advice = (
                "For Atari, wrap the environment in AtariWrapper(env, clip_reward=False, terminal_on_life_loss=False)"
            )
        elif self._wrappers:
            advice = f"Its config.yml says that the environment was wrapped in {self._wrappers:.300}: do the same"
        else:
            advice = "Record it in the environment that it was trained in, with the same wrappers"
        could_be_stacked = self._frame_stack == 1 and math.prod(trained.shape or (1,)) > 1
        return advice + (", and the same stack of frames if it had one." if could_be_stacked else ".")


def _channels_first(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (shape[2], *shape[:2]) if len(shape) == 3 else shape


def _same_discrete_space(trained: spaces.Space[Any], given: spaces.Space[Any]) -> bool:
    return isinstance(given, type(trained)) and all(
        np.array_equal(np.ravel(getattr(trained, name, 0)), np.ravel(getattr(given, name, 0)))
        for name in ("n", "nvec", "start")
    )


def _same_action_space(trained: spaces.Space[Any], given: spaces.Space[Any]) -> bool:
    if not isinstance(trained, spaces.Box):
        return _same_discrete_space(trained, given)
    if not isinstance(given, spaces.Box) or trained.shape != given.shape:
        return False
    return np.allclose(trained.low, given.low) and np.allclose(trained.high, given.high)


def _describe_space(space: spaces.Space[Any]) -> str:
    """A space as text, without a Box's bounds, which are long and are not compared."""
    if isinstance(space, spaces.Dict):
        return f"Dict({', '.join(f'{key!r}: {_describe_space(part)}' for key, part in space.spaces.items())})"
    return f"Box({space.shape}, {space.dtype})" if isinstance(space, spaces.Box) else str(space)
