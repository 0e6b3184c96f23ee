"""Rebuilds the network in a zip from any version of Stable-Baselines3, without the algorithm that trained it."""

import enum
import re
from typing import Any, TypeAlias

import torch
from stable_baselines3.common.policies import BasePolicy

from ....schema.errors import Error, listing
from .archive import Archive

Weights: TypeAlias = dict[str, torch.Tensor]


class Family(enum.Enum):
    """The kinds of network, by their base class's name, as sb3-contrib is optional. A subclass comes first."""

    RECURRENT = "RecurrentActorCriticPolicy"
    MASKABLE = "MaskableActorCriticPolicy"
    ACTOR_CRITIC = "ActorCriticPolicy"  # PPO, A2C and TRPO.
    DQN = "DQNPolicy"
    QRDQN = "QRDQNPolicy"
    SAC = "SACPolicy"
    TQC = "TQCPolicy"
    CROSSQ = "CrossQPolicy"
    TD3 = "TD3Policy"  # And DDPG.
    ARS = "ARSPolicy"


ON_POLICY = (Family.ACTOR_CRITIC, Family.RECURRENT, Family.MASKABLE)
SOFT_ACTOR_CRITICS = (Family.SAC, Family.TQC, Family.CROSSQ)


def is_from_sb3(definition: object) -> bool:
    return definition.__module__.startswith(("stable_baselines3.", "sb3_contrib."))


def family_of(policy_class: type) -> Family | None:
    bases = {base.__name__ for base in policy_class.__mro__ if is_from_sb3(base)}
    return next((family for family in Family if family.value in bases), None)


def build_network(archive: Archive) -> BasePolicy:
    """The zip's policy network with its weights, on the CPU, in eval mode and without gradients."""
    policy_class, family = _policy_class(archive)
    kwargs = dict(archive.read_code("policy_kwargs") or {})
    weights = archive.weights()
    kwargs.pop("device", None)
    if kwargs.pop("sde_net_arch", None) is not None:
        raise _unsupported_error(archive, "a model with sde_net_arch, which Stable-Baselines3 has dropped")
    if family in (Family.ACTOR_CRITIC, Family.RECURRENT):
        kwargs["use_sde"] = archive.settings.get("use_sde", False)
    elif family not in SOFT_ACTOR_CRITICS and not kwargs.get("use_sde"):
        kwargs.pop("use_sde", None)
    if family in ON_POLICY:
        _unshare_layers(kwargs, weights)
    if is_from_sb3(policy_class) and family is not Family.ARS:
        # The optimiser and orthogonal initialisation serve only training, and take most of the time to load.
        kwargs |= {"optimizer_class": lambda *args, **kwargs: None}
        kwargs |= {"ortho_init": False} if family in ON_POLICY else {}
        # The default widths have changed between versions.
        if family in (Family.SAC, Family.TD3, Family.TQC) and kwargs.get("net_arch") is None:
            actor = _layer_widths(weights, "actor.latent_pi") or _layer_widths(weights, "actor.mu")[:-1]
            kwargs["net_arch"] = {"pi": actor, "qf": _layer_widths(weights, "critic.qf0")[:-1]}
    learning_rate = [] if family is Family.ARS else [lambda progress: 0.0]
    action_space: Any = archive.action_space  # Each policy class takes a different kind of space.
    try:
        with torch.random.fork_rng(devices=[]):  # Initialising layers would advance the user's generator.
            network = policy_class(archive.observation_space, action_space, *learning_rate, **kwargs)
    except (TypeError, ValueError, AssertionError) as error:
        raise Error(
            f"{archive.path}: its {policy_class.__name__} cannot be built ({error}). "
            "Use the version of Stable-Baselines3 and the code that it was trained with."
        ) from error
    if not uses_sb3_methods(network, "predict", "_predict") or (
        family in SOFT_ACTOR_CRITICS and not uses_sb3_methods(network.get_submodule("actor"), "forward")
    ):
        raise _unsupported_error(archive, f"a {policy_class.__name__}, which picks actions in a way of its own")
    _load_weights(network, weights, archive)
    network.set_training_mode(False)
    return network.eval().requires_grad_(False)


def uses_sb3_methods(network: torch.nn.Module, *methods: str) -> bool:
    """Whether these methods are Stable-Baselines3's own, and not a subclass's."""
    return all(is_from_sb3(getattr(network, method)) for method in methods)


def _policy_class(archive: Archive) -> tuple[type[BasePolicy], Family]:
    policy_class = archive.read_code("policy_class")
    if not isinstance(policy_class, type) or (family := family_of(policy_class)) is None:
        raise _unsupported_error(archive, f"a {getattr(policy_class, '__name__', policy_class)}")
    return policy_class, family


def _unsupported_error(archive: Archive, what: str) -> Error:
    return Error(
        f"{archive.path} is {what}. load_sb3 reads the policies of Stable-Baselines3 and sb3-contrib. "
        "Load this one yourself, and record a function that calls its predict."
    )


def _layer_widths(weights: Weights, prefix: str) -> list[int]:
    """The output size of each linear layer under a prefix."""
    return [len(weight) for key, weight in weights.items() if re.fullmatch(rf"{prefix}\.\d+\.weight", key)]


def _unshare_layers(kwargs: dict[str, Any], weights: Weights) -> None:
    """Convert, in place, a network whose actor and critic share layers.

    Before version 1.8, net_arch listed the shared layers, and then a dict of the separate ones.
    Giving each a copy of the shared layers computes the same numbers.
    """
    layers = kwargs.get("net_arch")
    is_shared = any(key.startswith("mlp_extractor.shared_net.") for key in weights)
    if not isinstance(layers, list) or not (is_shared or any(isinstance(layer, dict) for layer in layers)):
        return
    count = next((position for position, layer in enumerate(layers) if isinstance(layer, dict)), len(layers))
    separate = layers[count] if count < len(layers) else {}
    kwargs["net_arch"] = {side: layers[:count] + separate.get(side, []) for side in ("pi", "vf")}
    renamed = {}
    for key in list(weights):
        if found := re.fullmatch(r"mlp_extractor\.(shared|policy|value)_net\.(\d+)\.(.+)", key):
            weight = weights.pop(key)
            position = int(found[2]) + (0 if found[1] == "shared" else 2 * count)  # An activation follows each.
            for side in ("policy", "value") if found[1] == "shared" else (found[1],):
                renamed[f"mlp_extractor.{side}_net.{position}.{found[3]}"] = weight
    weights.update(renamed)


def _load_weights(network: BasePolicy, weights: Weights, archive: Archive) -> None:
    expected = network.state_dict()
    # Old versions saved a shared feature extractor under this one name, and some saved an unused one there.
    for key in [key for key in weights if key.startswith("features_extractor.")]:
        for name in (f"pi_{key}", f"vf_{key}"):
            if name in expected and network.share_features_extractor:
                weights.setdefault(name, weights[key])
        if network.features_extractor is None:
            del weights[key]
    if "action_net.weight" in weights and "action_net.0.weight" in expected:  # Early versions of ARS's linear policy.
        weights = {key.replace("action_net.", "action_net.0."): weight for key, weight in weights.items()}
    try:
        network.load_state_dict(weights)
    except RuntimeError:
        shapes = [{key: getattr(value, "shape", None) for key, value in each.items()} for each in (expected, weights)]
        mismatched = sorted({key for key, _ in shapes[0].items() ^ shapes[1].items()})
        raise Error(
            f"{archive.path}: its weights do not fit the network that it describes, at {listing(mismatched, 3)}. "
            "Use the version of Stable-Baselines3 and the code that it was trained with."
        ) from None
