"""The kinds of policy network in Stable-Baselines3 and sb3-contrib. They go by name, as sb3-contrib is optional."""

import enum


class Family(enum.Enum):
    """The value is the name of the base class. A subclass comes before the class that it extends."""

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
