"""Picks actions with each family of Stable-Baselines3 networks, and collects the outputs to store with them.

Deterministic actions come from the operations that `predict` runs, so that they are equal to the last bit.
Samples are drawn here, because Stable-Baselines3 would draw them from the global generators.
"""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.distributions import (
    CategoricalDistribution,
    Distribution,
    StateDependentNoiseDistribution,
)
from stable_baselines3.common.type_aliases import PyTorchObs
from torch.distributions import Bernoulli, Categorical, Normal

from ....schema.errors import Error
from ....schema.values import to_numpy
from ..device_transfer import to_host
from ..sampling import flat_masks, log_prob_of, sample_choices
from ..torch_distributions import pad_and_stack
from ..turns import Decision, Rows
from .network import SOFT_ACTOR_CRITICS, Family, family_of, uses_sb3_methods

_NOISE_KEY = "load_sb3 noise"  # The key of the gSDE noise in `context.memory`.
_LSTM_KEY = "load_sb3 lstm"
_SQUASH_EPSILON = 1e-6  # Stable-Baselines3's, so that log_prob is the number that it trains on.

Memory = dict[Any, Any]  # A `Context.memory`.
# A batch of actions, and the other outputs by column name.
ActionsAndOutputs = tuple[torch.Tensor | np.ndarray, dict[str, torch.Tensor | np.ndarray]]


class ActionSelector:
    """Runs a network on a preprocessed batch, and returns its actions, action distribution and value."""

    def __init__(self, network: Any, settings: dict[str, Any], deterministic: bool) -> None:
        """`network` is of any `Family`. Their classes share no type that has the methods used here."""
        self.family = family_of(type(network))
        self.device = network.device
        self._network = network
        self._deterministic = deterministic
        self.can_sample = self.family not in (Family.TD3, Family.ARS)
        self._exploration_rate = float(settings.get("exploration_rate") or 0)
        self._sde_sample_freq = int(settings.get("sde_sample_freq") or -1)
        self._is_standard_actor_critic = self.family is Family.ACTOR_CRITIC and uses_sb3_methods(
            network, "get_distribution", "predict_values", "extract_features"
        )

    def __call__(self, observations: Any, rows: Rows) -> Decision:
        network, space = self._network, self._network.action_space
        if not rows.seats and self.family is Family.RECURRENT:
            raise Error("a recurrent agent keeps its state in the context, so it can run only inside a recording.")
        memories = [seat.memory for seat in rows.seats]
        masks = [seat.action_mask for seat in rows.seats]
        with torch.inference_mode():
            try:
                action, outputs = self.run(network.obs_to_tensor(observations)[0], rows, memories, masks)
            except ValueError as error:
                if "to satisfy the constraint" not in str(error):  # torch's distributions say this of a NaN.
                    raise
                raise _nan_error(rows) from None
        arrays = to_host({"action": action, **outputs})
        action = arrays.pop("action").reshape(-1, *(space.shape or ()))
        if np.isnan(arrays.get("q_values", arrays.get("scores", arrays.get("probs", action)))).any():
            raise _nan_error(rows)
        if isinstance(space, spaces.Box):
            action = network.unscale_action(action) if network.squash_output else np.clip(action, space.low, space.high)
        return Decision(action, **arrays)

    def run(self, batch: PyTorchObs, rows: Rows, memories: list[Memory], masks: list[Any]) -> ActionsAndOutputs:
        """The network's actions and outputs. `memories` and `masks` have each row's state and action mask."""
        network, logits = self._network, None
        match self.family:
            case Family.DQN:
                return self._epsilon_greedy(network.q_net(batch), {}, rows)
            case Family.QRDQN:
                quantiles = network.quantile_net(batch)  # [N, quantiles, actions]
                return self._epsilon_greedy(quantiles.mean(dim=1), {"quantiles": quantiles}, rows)
            case Family.ARS:
                values = network.action_net(network.extract_features(batch, network.features_extractor))
                is_box = isinstance(network.action_space, spaces.Box)
                return (values, {}) if is_box else (values.argmax(dim=1), {"scores": values})
            case Family.RECURRENT:
                distribution, value = self._recurrent(batch, memories)
            case Family.MASKABLE:
                distribution = network.get_distribution(batch, self._flat_masks(masks, rows))
                value = network.predict_values(batch)
            case Family.ACTOR_CRITIC:
                distribution, value, logits = self._actor_critic(batch)
            case _:
                return self._actor_and_q(batch, rows)
        if isinstance(network.action_space, spaces.Box):
            action, outputs = self._gaussian(distribution, network.log_std, rows)
        else:
            action, outputs = self._discrete(distribution, logits, rows)
        return action, outputs | {"value": value.flatten()}

    def _actor_critic(self, batch: PyTorchObs) -> tuple[Distribution, torch.Tensor, torch.Tensor | None]:
        """The distribution, the value and, for discrete actions, the raw logits, which the distribution normalises."""
        network = self._network
        if not self._is_standard_actor_critic:
            return network.get_distribution(batch), network.predict_values(batch), None
        # One pass through a shared feature extractor serves actor and critic.
        features = network.extract_features(batch)
        for_actor, for_critic = (features, features) if network.share_features_extractor else features
        latent = network.mlp_extractor.forward_actor(for_actor)
        value = network.value_net(network.mlp_extractor.forward_critic(for_critic))
        logits = None if isinstance(network.action_space, spaces.Box) else network.action_net(latent)
        if type(network.action_dist) is CategoricalDistribution:  # Checking its arguments takes as long as the actor.
            network.action_dist.distribution = Categorical(logits=logits, validate_args=False)
            return network.action_dist, value, logits
        return network._get_action_dist_from_latent(latent), value, logits

    def _recurrent(self, batch: PyTorchObs, memories: list[Memory]) -> tuple[Distribution, torch.Tensor]:
        """RecurrentPPO. A row's state is [4, layers, size]: the hidden and cell states of the actor and the critic."""
        from sb3_contrib.common.recurrent.type_aliases import RNNStates

        network = self._network
        layers, _, size = network.lstm_hidden_state_shape
        at_reset = torch.zeros(4, layers, size, device=self.device)
        before = torch.stack([memory.get(_LSTM_KEY, at_reset) for memory in memories], dim=2)
        states = RNNStates((before[0], before[1]), (before[2], before[3]))
        _, value, _, after = network(batch, states, at_reset.new_zeros(len(memories)), deterministic=True)
        for memory, state in zip(memories, torch.stack([*after.pi, *after.vf]).unbind(dim=2), strict=True):
            memory[_LSTM_KEY] = state
        return network.action_dist, value  # The call has left this step's distribution there.

    def _flat_masks(self, masks: list[Any], rows: Rows) -> np.ndarray | None:
        """The rows' action masks as MaskablePPO takes them, with the choices of all action dimensions on one axis."""
        for seat in rows.seats:
            if seat.action_mask is None:
                raise seat.error_at_step(
                    "a MaskablePPO agent got no action mask, so it would choose illegal actions. Give the environment "
                    "a method action_masks(), or put 'action_mask' in its info."
                )
        return flat_masks(masks, None) if masks and all(mask is not None for mask in masks) else None

    def _epsilon_greedy(self, q_values: torch.Tensor, outputs: dict[str, Any], rows: Rows) -> ActionsAndOutputs:
        """DQN and QR-DQN. Sampling uses the exploration rate that the model was saved with."""
        best = to_numpy(q_values.argmax(dim=1))
        outputs = {"q_values": q_values, **outputs}
        if self._deterministic:
            return best, outputs
        probs = np.full(q_values.shape, self._exploration_rate / q_values.shape[1])
        probs[np.arange(len(best)), best] += 1 - self._exploration_rate
        action = sample_choices(probs, rows)
        return action, outputs | {"probs": probs, "log_prob": np.log(probs[np.arange(len(best)), action])}

    def _actor_and_q(self, batch: PyTorchObs, rows: Rows) -> ActionsAndOutputs:
        """SAC, CrossQ, TD3 and DDPG, whose value is the smallest Q-value, and TQC, whose value is the mean quantile."""
        network = self._network
        if self.family in SOFT_ACTOR_CRITICS:
            mean, log_std, extra = network.actor.get_action_dist_params(batch)
            distribution = network.actor.action_dist.proba_distribution(mean, log_std, **extra)
            action, outputs = self._gaussian(distribution, log_std, rows)
        else:
            action, outputs = network.actor(batch), {}
        estimates = network.critic(batch, action)
        if self.family is Family.TQC:  # [N, critics, quantiles]
            return action, outputs | {"value": estimates.mean(dim=(1, 2)), "quantiles": estimates}
        return action, outputs | {"value": torch.cat(estimates, dim=1).amin(dim=1)}

    def _discrete(self, distribution: Any, logits: torch.Tensor | None, rows: Rows) -> ActionsAndOutputs:
        """Discrete, MultiDiscrete or MultiBinary actions. `logits` are the network's raw ones, if known."""
        inner = getattr(distribution, "distributions", None) or distribution.distribution
        if isinstance(inner, Bernoulli):
            logits = torch.stack([torch.zeros_like(inner.logits), inner.logits], dim=-1)
            probs = torch.stack([(-inner.logits).sigmoid(), inner.probs], dim=-1)
            log_probs = logits.log_softmax(dim=-1)
        elif isinstance(inner, list):
            probs = pad_and_stack([part.probs for part in inner], 0)
            log_probs = pad_and_stack([part.logits for part in inner], -np.inf)
            sizes = [int(size) for size in distribution.action_dims]
            logits = log_probs if logits is None else pad_and_stack(logits.split(sizes, dim=1), -np.inf)
        else:
            probs, log_probs = inner.probs, inner.logits
            logits = log_probs if logits is None else logits
        action = to_numpy(distribution.mode())
        if not self._deterministic:
            action = sample_choices(to_numpy(probs), rows).astype(action.dtype)
        log_prob = log_prob_of(to_numpy(log_probs), action.astype(np.int64))
        return action, {"logits": logits, "probs": probs, "log_prob": log_prob}

    def _gaussian(self, distribution: Distribution, log_std: torch.Tensor, rows: Rows) -> ActionsAndOutputs:
        """Box actions, from a Gaussian that may be squashed by tanh or use state-dependent noise (gSDE)."""
        normal = distribution.distribution
        if not isinstance(normal, Normal):
            raise Error(
                f"load_sb3 cannot describe a {type(distribution).__name__}. "
                "Load the model yourself, and record a function that calls its predict."
            )
        sample = normal.mean
        if not self._deterministic and isinstance(distribution, StateDependentNoiseDistribution):
            matrices = self._noise_matrices(distribution.get_std(log_std), rows, sample)
            sample = sample + torch.bmm(distribution._latent_sde[:, None], matrices)[:, 0]
        elif not self._deterministic:
            noise = rows.draws(sample).normal((sample.shape[1],))
            sample = sample + normal.stddev * sample.new_tensor(noise)
        action, log_prob = sample, normal.log_prob(sample).sum(dim=1)
        if getattr(distribution, "bijector", None) is not None or hasattr(distribution, "gaussian_actions"):
            action = torch.tanh(sample)
            log_prob = log_prob - torch.log(1 - action**2 + _SQUASH_EPSILON).sum(dim=1)
        shape = (-1, *(self._network.action_space.shape or ()))
        return action, {"mean": normal.mean.reshape(shape), "std": normal.scale.reshape(shape), "log_prob": log_prob}

    def _noise_matrices(self, std: torch.Tensor, rows: Rows, like: torch.Tensor) -> torch.Tensor:
        """Each row's gSDE matrix, which maps the last layer to noise. It is resampled every `sde_sample_freq` steps."""
        matrices, noise = [], None
        for row, memory in enumerate([seat.memory for seat in rows.seats] or [{} for _ in like]):
            matrix, uses = memory.get(_NOISE_KEY, (None, 0))
            if matrix is None or uses == self._sde_sample_freq:
                noise = rows.draws(like).normal(tuple(std.shape)) if noise is None else noise
                matrix, uses = std * std.new_tensor(noise[row]), 0
            memory[_NOISE_KEY] = matrix, uses + 1
            matrices.append(matrix)
        return torch.stack(matrices)


def _nan_error(rows: Rows) -> Error:
    problem = "the network gave NaN. Either its training diverged, or an observation holds NaN or infinity."
    return rows.seats[0].error_at_step(problem) if len(rows.seats) == 1 else Error(problem)
