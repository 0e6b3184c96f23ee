"""The flags that name a policy or an environment, and the loading of what they name."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, Self

import typer

from ..schema.errors import Error, naming_extras, suggest, warn

if TYPE_CHECKING:
    from ..recorder.policies.interface import Policy
    from ..schema.run import Run

_ENV_HELP = "A Gymnasium id, or file.py:function or module:function for a function that makes the environment."
FUNCTION_HELP = (
    "file.py:function or module:function for a function that returns a policy. "
    "It is given env and checkpoint if it has parameters of those names."
)
POLICY_HELP = f"random, a Stable-Baselines3 zip, or {FUNCTION_HELP}"

EnvArgument = Annotated[str, typer.Argument(metavar="ENV", help=_ENV_HELP)]
EnvOption = Annotated[str | None, typer.Option(help=f"{_ENV_HELP} By default, the run's own id.")]
CheckpointOption = Annotated[
    str | None, typer.Option(metavar="FILE", help="The policy's weights. Its path and hash are stored.")
]

_SB3_PANEL = "For a Stable-Baselines3 zip"
_NORMALIZE_WORDS = {"true": True, "false": False, "none": False}  # Any other value of --normalize is a path.


@dataclass
class Sb3Flags:
    """The arguments of `load_sb3`."""

    normalize: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="VecNormalize's statistics, or false for none. By default, found.",
            rich_help_panel=_SB3_PANEL,
        ),
    ] = None
    deterministic: Annotated[
        bool | None,
        typer.Option(
            "--deterministic/--stochastic",
            help="Take the best action (the default), or sample.",
            rich_help_panel=_SB3_PANEL,
        ),
    ] = None
    device: Annotated[str | None, typer.Option(help="Where it runs, such as cuda.", rich_help_panel=_SB3_PANEL)] = None
    saliency: Annotated[
        str | None,
        typer.Option(metavar="gradient|occlusion", help="Store a saliency mask.", rich_help_panel=_SB3_PANEL),
    ] = None

    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for `load_sb3`, of the flags that were given."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        if self.normalize is not None:
            given["normalize"] = _NORMALIZE_WORDS.get(self.normalize.lower(), self.normalize)
        return given


def env_source(reference: str) -> str | Callable[..., Any]:
    """The function that ENV names, or else ENV itself, as a Gymnasium id.

    An id may have the form "module:Name" too, so that form means a function only if the module has one of that name.
    """
    location, _, name = reference.rpartition(":")
    if location.endswith(".py") or (location and callable(getattr(_load_module(location), name, None))):
        return load_function("ENV", reference)
    return reference


def load_function(flag: str, reference: str) -> Callable[..., Any]:
    """The function in "file.py:function" or "module:function"."""
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise Error(f"{flag} {reference!r} is not understood. Write file.py:function or module:function.")
    module = _load_file(Path(location)) if location.endswith(".py") else _load_module(location)
    if not callable(getattr(module, name, None)):
        functions = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise Error(f"{location} has no function {name!r}. {suggest(name, functions, 'functions')}")
    return getattr(module, name)


def _load_file(path: Path) -> ModuleType:
    import cloudpickle

    if not path.is_file():
        raise Error(f"there is no file {path}.")
    name = f"_rollbook_{path.stem}"
    if getattr(sys.modules.get(name), "__file__", None) != str(path.resolve()):
        sys.path.insert(0, str(path.resolve().parent))  # So that it can import the files beside it, as a script can.
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
        cloudpickle.register_pickle_by_value(sys.modules[name])  # A worker could not import it by this name.
    return sys.modules[name]


def _load_module(name: str) -> ModuleType:
    missing = Error(f"there is no module {name!r}. For a file, write file.py:function.")
    if not name or name.startswith("."):
        raise missing
    sys.path.append(os.getcwd())
    try:
        with naming_extras(name):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise missing from None


class PolicyFactory(contextlib.ExitStack):
    """Builds the policy that --policy names: "random", a Stable-Baselines3 zip, or a function that returns a policy.

    With no `reference`, each checkpoint is a Stable-Baselines3 zip. If the function takes `env`, one environment is
    made for it, and closed when this context manager exits.
    """

    def __init__(
        self, reference: str | None, env: Callable[[], Any], env_kwargs: Mapping[str, Any] | None, sb3: Sb3Flags
    ) -> None:
        super().__init__()
        self._reference, self._get_env_source, self._env_kwargs = reference, env, env_kwargs
        self._env: Any = None
        self._sb3_options = sb3.arguments()
        self._is_zip = reference is None or reference.lower().endswith(".zip") or _is_zip_without_suffix(reference)
        if not self._is_zip and self._sb3_options:
            raise Error(
                "--saliency, --normalize, --deterministic, --stochastic and --device apply only "
                "to a Stable-Baselines3 zip."
            )
        if not self._is_zip and Path(str(reference)).is_file() and reference != "random":
            raise Error(
                f"--policy {reference} is a file, but no Stable-Baselines3 zip. Name a function that returns the "
                "policy, as file.py:function, and give its weights with --checkpoint."
            )
        self._function = None if self._is_zip or reference == "random" else load_function("--policy", str(reference))

    @classmethod
    def for_run(cls, reference: str, run: "Run", env: str | None, sb3: Sb3Flags) -> Self:
        """For a policy that goes on from a stored run. Without --env, its environment is the run's."""
        from ..recorder.envs.describe import kwargs_to_remake
        from ..recorder.replay import stored_env

        if env is not None:
            return cls(reference, lambda: env_source(env), None, sb3)
        # A copy, because the environment may modify its arguments, and new files repeat this description.
        description = copy.deepcopy(run._current_snapshot().description)
        return cls(reference, lambda: stored_env(description).env, kwargs_to_remake(description), sb3)

    @property
    def made_env(self) -> bool:
        """Whether the policy's function has been given an environment."""
        return self._env is not None

    def check_can_sweep(self, checkpoints: Sequence[Path]) -> None:
        """Raise if a sweep could not load these checkpoints, or would run the same policy for all of them."""
        if self._reference is None:
            if other := next((path for path in checkpoints if path.suffix.lower() != ".zip"), None):
                raise Error(f"{other} is no Stable-Baselines3 zip. Give --policy file.py:function to load it.")
        elif self._function is None or "checkpoint" not in inspect.signature(self._function).parameters:
            raise Error(
                f"--policy {self._reference} would be the same for every checkpoint. Name a function that has a "
                "parameter named checkpoint, or leave --policy out for Stable-Baselines3 zips."
            )

    def make(self, checkpoint: str | None) -> "Policy":
        if self._is_zip:
            from ..recorder.policies.sb3.policy import load_sb3

            if self._reference is not None and checkpoint is not None:
                raise Error("a Stable-Baselines3 zip is its own checkpoint. Leave --checkpoint out.")
            return load_sb3(str(self._reference or checkpoint), **self._sb3_options)
        if self._function is None:
            if checkpoint is not None:
                raise Error("--checkpoint needs a --policy that loads it. Without one, the actions would be random.")
            return "random"
        arguments = self._arguments(inspect.signature(self._function).parameters, checkpoint)
        if checkpoint is not None and "checkpoint" not in arguments:
            warn(
                f"--checkpoint is stored as the policy's weights, but --policy {self._reference} is not given it. "
                "Name a function that has a parameter named checkpoint, or leave --checkpoint out."
            )
        policy = self._function(**arguments)
        if policy is None:
            raise Error(f"{self._reference} returned None. It must return a policy.")
        return policy

    def _arguments(self, parameters: Mapping[str, inspect.Parameter], checkpoint: str | None) -> dict[str, Any]:
        """The `env` and `checkpoint` that the user's function asks for. Raises if it requires anything else."""
        from ..recorder.envs import environments

        arguments = {"checkpoint": checkpoint} if "checkpoint" in parameters and checkpoint is not None else {}
        for name, parameter in parameters.items():
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if name not in ("env", *arguments) and parameter.default is parameter.empty and not variadic:
                if name == "checkpoint":
                    raise Error(f"{self._reference} needs a checkpoint. Give it with --checkpoint.")
                raise Error(
                    f"{self._reference} needs the argument {name!r}. --policy names a function that returns a "
                    "policy, and that may take env and checkpoint."
                )
        if "env" in parameters and self._env is None:
            [self._env] = self.enter_context(environments.opened(self._get_env_source(), self._env_kwargs, 1, False))
        return arguments | ({"env": self._env} if "env" in parameters else {})


def _is_zip_without_suffix(reference: str) -> bool:
    """Whether this names a zip without its ".zip", as Stable-Baselines3 allows."""
    return reference != "random" and os.path.isfile(f"{reference}.zip")
