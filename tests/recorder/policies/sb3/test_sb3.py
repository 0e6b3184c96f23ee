"""What load_sb3 decides and stores, against Stable-Baselines3's own predict. Files are in test_sb3_files.py."""

import io
import math
import pickle
import zipfile

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import rollbook
from support import Counter, assert_same, plain_loop, python, real

sb3 = pytest.importorskip("stable_baselines3")

import torch  # noqa: E402
from stable_baselines3.common.policies import ActorCriticPolicy  # noqa: E402
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor  # noqa: E402
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize, VecTransposeImage  # noqa: E402

VECTOR = spaces.Box(-3, 3, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 0.5]))
THREE = spaces.Discrete(3)
UNSORTED = spaces.Dict([("z", VECTOR), ("image", IMAGE), ("a", spaces.Discrete(4))])


class RandomObservationEnv(gym.Env):
    """Observations are drawn from their space, or all equal to the first."""

    def __init__(self, observations=VECTOR, actions=THREE, steps=6, still=False):
        self.observation_space, self.action_space = pickle.loads(pickle.dumps((observations, actions)))
        self.steps, self.still = steps, still

    def reset(self, *, seed=None, options=None):
        if self.still or seed is not None:
            self.observation_space.seed(0 if self.still else seed)
        self.t, self.first = 0, self.observation_space.sample()
        return self.first, {}

    def step(self, action):
        self.t += 1
        return self.first if self.still else self.observation_space.sample(), 1.0, self.t == self.steps, False, {}


def tiny_model(algorithm, env, policy=None, **options):
    """A small model whose weights are large enough for its actions to vary."""
    space = env.observation_space
    policy = policy or (
        "MultiInputPolicy"
        if isinstance(space, spaces.Dict)
        else "CnnPolicy"
        if space.dtype == np.uint8
        else "MlpPolicy"
    )
    kwargs = {"net_arch": [8]} | options.pop("policy_kwargs", {})
    if policy == "CnnPolicy":
        kwargs["features_extractor_kwargs"] = {"features_dim": 8}
    options |= {} if algorithm in ("PPO", "A2C") else {"buffer_size": 10}
    model = getattr(sb3, algorithm)(policy, env, seed=0, device="cpu", policy_kwargs=kwargs, **options)
    with torch.no_grad():
        for parameter in model.policy.parameters():
            parameter.normal_(0, 1.5 / math.sqrt(parameter[0].numel()) if parameter.ndim > 1 else 0.2)
    return model


@pytest.fixture
def load(tmp_path):
    def load(model, **options):
        model.save(tmp_path / "agent.zip")
        return rollbook.load_sb3(tmp_path / "agent.zip", **options)

    return load


def assert_as_predict(run, env, model, prepare=lambda observation: observation):
    for episode in run:
        want = plain_loop(env, lambda seen: model.predict(prepare(seen), deterministic=True)[0][()], episode.seed)
        assert_same(episode["action"], want["action"])
        assert_same(episode["reward"], want["reward"])
        if want["observation"].dtype != object:
            assert_same(episode["observation"], want["observation"])


CHOICE, GAUSSIAN = {"logits", "probs", "log_prob", "value"}, {"mean", "std", "log_prob", "value"}
SQUASHED = {"use_sde": True, "policy_kwargs": {"squash_output": True}}
KINDS = {
    "ppo": ("PPO", VECTOR, THREE, {}, CHOICE),
    "ppo gaussian": ("PPO", VECTOR, TORQUES, {}, GAUSSIAN),
    "ppo matrix of actions": ("PPO", VECTOR, spaces.Box(-1, 1, (2, 2)), {}, GAUSSIAN),
    "ppo gsde": ("PPO", VECTOR, TORQUES, {"use_sde": True}, GAUSSIAN),
    "ppo squashed": ("PPO", VECTOR, TORQUES, SQUASHED, GAUSSIAN),
    "ppo multidiscrete": ("PPO", spaces.MultiDiscrete([3, 5]), spaces.MultiDiscrete([2, 4]), {}, CHOICE),
    "ppo multibinary": ("PPO", spaces.MultiBinary(5), spaces.MultiBinary(4), {}, CHOICE),
    "ppo image": ("PPO", IMAGE, TORQUES, {}, GAUSSIAN),
    "ppo channels first": ("PPO", spaces.Box(0, 255, (2, 36, 36), np.uint8), TORQUES, {}, GAUSSIAN),
    "ppo unshared": ("PPO", IMAGE, TORQUES, {"policy_kwargs": {"share_features_extractor": False}}, GAUSSIAN),
    "ppo dict": ("PPO", UNSORTED, TORQUES, {}, GAUSSIAN),
    "a2c": ("A2C", spaces.Discrete(7), THREE, {"policy_kwargs": {"activation_fn": torch.nn.ELU}}, CHOICE),
    "dqn": ("DQN", VECTOR, THREE, {}, {"q_values"}),
    "dqn image": ("DQN", IMAGE, THREE, {}, {"q_values"}),
    "sac": ("SAC", spaces.Box(-3, 3, (3,), np.float64), TORQUES, {}, GAUSSIAN),
    "sac gsde": ("SAC", VECTOR, TORQUES, {"use_sde": True}, GAUSSIAN),
    "sac dict": ("SAC", UNSORTED, TORQUES, {}, GAUSSIAN),
    "sac default layers": ("SAC", VECTOR, TORQUES, {"policy_kwargs": {"net_arch": None}}, GAUSSIAN),
    "td3": ("TD3", VECTOR, TORQUES, {}, {"value"}),
    "td3 default layers": ("TD3", VECTOR, TORQUES, {"policy_kwargs": {"net_arch": None}}, {"value"}),
    "ddpg": ("DDPG", VECTOR, TORQUES, {}, {"value"}),
}


def kind(name, **env_options):
    algorithm, observations, actions, options, _ = KINDS[name]
    return RandomObservationEnv(observations, actions, **env_options), tiny_model(
        algorithm, RandomObservationEnv(observations, actions), **options
    )


@pytest.mark.parametrize("name", KINDS)
def test_actions_equal_predict_to_the_last_bit(db, load, name):
    env, model = kind(name)
    run = db.record(env, load(model), episodes=2, seed=3)
    assert_as_predict(run, env, model)
    assert set(run.columns) & {*CHOICE, *GAUSSIAN, "q_values"} == KINDS[name][-1]


def close(got, want):
    np.testing.assert_allclose(got, want.detach() if torch.is_tensor(want) else want, rtol=2e-4, atol=2e-5)


def inputs(model, episode):
    return model.policy.obs_to_tensor(episode["observation"][:-1])[0]


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", ["ppo", "ppo multidiscrete", "ppo multibinary", "a2c"])
def test_choices_are_described_as_training_evaluates_them(db, load, name, deterministic):
    env, model = kind(name)
    [episode] = db.record(env, load(model, deterministic=deterministic), seed=0)
    value, log_prob, entropy = model.policy.evaluate_actions(inputs(model, episode), torch.tensor(episode["action"]))
    close(episode["value"], value[:, 0])
    close(episode["log_prob"], log_prob)
    probs = torch.tensor(episode["probs"])
    close(torch.tensor(episode["logits"]).softmax(-1), probs)
    close(torch.special.entr(probs).reshape(6, -1).sum(1), entropy)
    assert probs.shape[1:] == {"ppo multidiscrete": (2, 4), "ppo multibinary": (4, 2)}.get(name, (3,))
    if deterministic:
        assert (episode["probs"].argmax(-1) == episode["action"]).all()


def test_outputs_worked_out_from_the_weights(db, load):
    env, model = kind("ppo")
    [episode] = db.record(env, load(model), seed=0)
    w = {key: value.numpy() for key, value in model.policy.state_dict().items()}

    def layer(name, x):
        return x @ w[f"{name}.weight"].T + w[f"{name}.bias"]

    seen = episode["observation"][:-1]
    close(episode["logits"], layer("action_net", np.tanh(layer("mlp_extractor.policy_net.0", seen))))
    close(episode["value"], layer("value_net", np.tanh(layer("mlp_extractor.value_net.0", seen)))[:, 0])


@pytest.mark.parametrize("name", ["ppo gaussian", "ppo gsde", "ppo unshared"])
def test_a_gaussian_is_described_before_clipping(db, load, name):
    env, model = kind(name)
    [episode] = db.record(env, load(model), seed=0)
    normal = model.policy.get_distribution(inputs(model, episode)).distribution
    close(episode["mean"], normal.mean)
    close(episode["std"], normal.stddev)
    close(episode["log_prob"], -np.log(episode["std"] * math.sqrt(2 * math.pi)).sum(1))
    close(episode["value"], model.policy.predict_values(inputs(model, episode))[:, 0])
    assert (episode["mean"] != episode["action"]).any()


@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize("name", ["sac", "sac gsde", "ppo squashed"])
def test_a_squashed_gaussian_is_described_before_tanh(db, load, name, deterministic):
    env, model = kind(name)
    [episode] = db.record(env, load(model, deterministic=deterministic), seed=0)
    batch, scaled = inputs(model, episode), torch.tensor(model.policy.scale_action(episode["action"]))
    if name == "ppo squashed":
        distribution = model.policy.get_distribution(batch)
    else:
        mean, log_std, extra = model.actor.get_action_dist_params(batch)
        distribution = model.actor.action_dist.proba_distribution(mean, log_std, **extra)
        close(episode["value"], torch.minimum(*model.critic(batch, scaled))[:, 0])
    close(episode["mean"], distribution.distribution.mean)
    close(episode["std"], distribution.distribution.stddev)
    assert np.allclose(np.tanh(episode["mean"]), scaled, atol=1e-5) == deterministic
    invertible = (scaled.abs() < 0.999).all(1)
    assert invertible.any()
    np.testing.assert_allclose(
        episode["log_prob"][invertible], distribution.log_prob(scaled).detach()[invertible], rtol=1e-3, atol=2e-3
    )


def test_q_values_and_the_value_of_a_deterministic_actor(db, load):
    env, model = kind("dqn")
    [episode] = db.record(env, load(model), seed=0)
    close(episode["q_values"], model.q_net(inputs(model, episode)))
    env, model = kind("td3")
    [episode] = db.record(env, load(model), seed=0)
    scaled = torch.tensor(model.policy.scale_action(episode["action"]))
    close(episode["value"], torch.minimum(*model.critic(inputs(model, episode), scaled))[:, 0])


def test_td3_says_that_it_cannot_sample(load):
    with pytest.warns(rollbook.DataWarning, match="has no effect on TD3"):
        load(kind("td3")[1], deterministic=False)


@pytest.mark.parametrize("name", ["ppo", "ppo multidiscrete", "ppo multibinary", "dqn"])
def test_choices_are_sampled_in_proportion(db, load, name):
    env, model = kind(name, still=True, steps=30)
    model.exploration_rate = 0.3
    run = db.record(lambda: kind_like(env), load(model, deterministic=False), episodes=40, num_envs=40, seed=0)
    probs = run[0]["probs"][0]
    shares = (run.read("action")[..., None] == np.arange(probs.shape[-1])).mean(axis=0)
    np.testing.assert_allclose(shares, probs, atol=0.05)
    assert (shares[probs == 0] == 0).all()
    if name == "dqn":
        close(np.sort(probs), [0.1, 0.1, 0.8])


def kind_like(env):
    return RandomObservationEnv(env.observation_space, env.action_space, env.steps, env.still)


@pytest.mark.parametrize("options", [{}, {"use_sde": True, "sde_sample_freq": 1}])
def test_gaussian_samples_have_the_stored_mean_and_std(db, load, options):
    env = RandomObservationEnv(VECTOR, spaces.Box(-1000, 1000, (2,)), steps=30, still=True)
    policy = load(tiny_model("PPO", kind_like(env), **options), deterministic=False)
    run = db.record(lambda: kind_like(env), policy, episodes=40, num_envs=40, seed=0)
    scores = (run.read("action") - run.read("mean")) / run.read("std")
    np.testing.assert_allclose([scores.mean(0), scores.std(0)], [[0, 0], [1, 1]], atol=0.1)
    close(run.read("log_prob"), (-(scores**2) / 2 - np.log(run.read("std") * math.sqrt(2 * math.pi))).sum(1))


@pytest.mark.parametrize(("every", "changes"), [(-1, []), (2, [2, 4])])
def test_gsde_keeps_its_noise_as_long_as_in_training(db, load, every, changes):
    env = RandomObservationEnv(VECTOR, spaces.Box(-1000, 1000, (1,)), still=True)
    policy = load(tiny_model("PPO", kind_like(env), use_sde=True, sde_sample_freq=every), deterministic=False)
    first, second = (episode["action"][:, 0] for episode in db.record(env, policy, episodes=2, seed=0))
    assert (np.flatnonzero(np.diff(first)) + 1).tolist() == changes
    assert first[0] != second[0]


@pytest.mark.parametrize("name", ["ppo", "ppo gaussian", "sac", "sac gsde", "dqn"])
def test_samples_come_only_from_the_episodes_own_generator(db, load, name):
    env, model = kind(name)
    model.exploration_rate = 0.5
    before = torch.get_rng_state()
    policy = load(model, deterministic=False)
    assert torch.equal(torch.get_rng_state(), before)
    alone = db.record(env, policy, episodes=3, seed=0)
    together = db.record(lambda: kind_like(env), policy, episodes=3, seed=0, num_envs=3)
    close(together.read("action"), alone.read("action"))
    assert not np.array_equal(db.record(env, load(model), episodes=3, seed=0).read("action"), alone.read("action"))


class Extractor(BaseFeaturesExtractor):
    def __init__(self, space, width):
        super().__init__(space, width)
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.BatchNorm1d(width), torch.nn.Dropout())

    def forward(self, observations):
        return self.layers(observations)


class CustomDistributionPolicy(ActorCriticPolicy):
    def get_distribution(self, obs):
        return super().get_distribution(-obs)


class Stubborn(ActorCriticPolicy):
    def _predict(self, observation, deterministic=False):
        return torch.zeros(len(observation), dtype=torch.long)


@pytest.mark.parametrize("algorithm", ["PPO", "SAC"])
def test_a_custom_extractor_runs_in_eval_mode(db, load, algorithm):
    env = RandomObservationEnv(VECTOR, TORQUES)
    custom = {"features_extractor_class": Extractor, "features_extractor_kwargs": {"width": 5}}
    model = tiny_model(algorithm, env, policy_kwargs=custom | {"activation_fn": lambda: torch.nn.LeakyReLU(0.3)})
    assert_as_predict(db.record(env, load(model), seed=0), env, model)


def test_a_subclass_is_followed_or_refused(db, load):
    env = RandomObservationEnv(steps=20)
    model = tiny_model("PPO", env, CustomDistributionPolicy)
    assert_as_predict(db.record(env, load(model), seed=0), env, model)
    with pytest.raises(rollbook.Error, match="Stubborn, which picks actions in a way of its own"):
        load(tiny_model("PPO", env, Stubborn))


def test_a_normaliser_is_applied_frozen_and_the_raw_observation_is_stored(db, load, tmp_path):
    wrapped = VecNormalize(DummyVecEnv([Counter]))
    wrapped.obs_rms.mean[:], wrapped.obs_rms.var[:] = 10, 4
    wrapped.save(tmp_path / "vecnormalize.pkl")
    model = tiny_model("PPO", wrapped, policy_kwargs={"net_arch": []})
    model.policy.value_net.load_state_dict({"weight": torch.ones(1, 1), "bias": torch.zeros(1)})  # Echoes its input.
    for episode in db.record(Counter(), load(model), episodes=3, seed=0):
        assert episode["observation"].tolist() == [[0], [1], [2], [3]]
        assert episode["value"].tolist() == [-5, -4.5, -4]
    assert db.record(Counter(), load(model, normalize=False))[0]["value"].tolist() == [0, 1, 2]
    wrapped.clip_obs = 4.25
    assert db.record(Counter(), load(model, normalize=wrapped))[0]["value"].tolist() == [-4.25, -4.25, -4]


def write_zoo_config(folder, **settings):
    pairs = "".join(f"  - - {name}\n    - {value}\n" for name, value in settings.items())
    (folder / "config.yml").write_text(f"!!python/object/apply:collections.OrderedDict\n-{pairs[1:]}")


GREY = spaces.Box(0, 255, (36, 36, 1), np.uint8)
PIPELINES = {
    "dict": (UNSORTED, lambda env: VecNormalize(env, norm_obs_keys=["z"]), None),
    "image": (spaces.Box(0, 255, (5, 6, 3), np.uint8), VecNormalize, None),
    "transposed": (spaces.Box(0, 255, (5, 6, 3), np.uint8), lambda env: VecNormalize(VecTransposeImage(env)), None),
    "rewards only": (VECTOR, lambda env: VecNormalize(env, norm_obs=False), None),
    "normalised, then stacked": (VECTOR, lambda env: VecFrameStack(VecNormalize(env), 3), None),
    "stacked": (VECTOR, lambda env: VecFrameStack(env, 2), 2),
    "stacked as for Atari": (GREY, lambda env: VecFrameStack(env, 4), 4),
    "stacked channels first": (spaces.Box(0, 255, (1, 36, 36), np.uint8), lambda env: VecFrameStack(env, 2), 2),
    "stacked dict": (spaces.Dict({"a": VECTOR, "b": GREY}), lambda env: VecFrameStack(env, 2), 2),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_inputs_equal_those_of_the_vectorised_wrappers(db, load, tmp_path, name):
    space, wrap, frame_stack = PIPELINES[name]
    wrapped = wrap(DummyVecEnv([lambda: RandomObservationEnv(space, TORQUES)]))
    model = tiny_model("A2C", wrapped)
    model.learn(10)
    if normalizer := model.get_vec_normalize_env():
        normalizer.save(tmp_path / "vecnormalize.pkl")
        normalizer.training = False
    if frame_stack:
        write_zoo_config(tmp_path, frame_stack=frame_stack)
    policy = load(model)
    run = db.record(RandomObservationEnv(space, TORQUES), policy, episodes=2, seed=5)
    for episode in run:
        wrapped.seed(episode.seed)
        seen = wrapped.reset()
        for stored, mean in zip(episode["action"], episode["mean"], strict=True):
            action = model.predict(seen, deterministic=True)[0]
            assert_same(stored, action[0])
            close(mean, model.policy.get_distribution(model.policy.obs_to_tensor(seen)[0]).mode()[0])
            seen = wrapped.step(action)[0]
    together = db.record(lambda: RandomObservationEnv(space, TORQUES), policy, episodes=2, seed=5, num_envs=2)
    close(together.read("mean"), run.read("mean"))
    derived = db.derive(run, policy, name="again")
    close(derived.read("derived.again.mean"), run.read("mean"))


def test_frames_that_the_environment_stacks_are_not_stacked_again(db, load, tmp_path):
    model = tiny_model("PPO", VecFrameStack(DummyVecEnv([lambda: RandomObservationEnv(VECTOR, TORQUES)]), 2))
    with pytest.raises(rollbook.Error, match="same stack of frames"):
        db.record(RandomObservationEnv(VECTOR, TORQUES), load(model))
    write_zoo_config(tmp_path, frame_stack=2)
    stacked = gym.wrappers.FrameStackObservation(RandomObservationEnv(VECTOR, TORQUES), 2, padding_type="zero")
    by_env = db.record(gym.wrappers.FlattenObservation(stacked), load(model), seed=0)
    assert_same(by_env.read("mean"), db.record(RandomObservationEnv(VECTOR, TORQUES), load(model), seed=0).read("mean"))


@pytest.mark.parametrize(
    ("trained", "given", "message"),
    [
        ((VECTOR, THREE), (spaces.Box(0, 1, (6,)), THREE), r"observations are Box\(\(3,\), float32\).*Box\(\(6,\)"),
        ((VECTOR, THREE), (spaces.Dict({"a": VECTOR}), THREE), "gives Dict"),
        ((spaces.Discrete(4), THREE), (spaces.Discrete(3), THREE), r"observations are Discrete\(4\)"),
        ((IMAGE, THREE), (spaces.Box(0, 1, IMAGE.shape), THREE), "uint8.*float32"),
        ((VECTOR, THREE), (VECTOR, spaces.Discrete(4)), r"actions are Discrete\(3\).*Discrete\(4\)"),
        ((VECTOR, THREE), (VECTOR, spaces.Discrete(3, start=-1)), "start=-1"),
        ((VECTOR, THREE), (VECTOR, spaces.MultiBinary(3)), "MultiBinary"),
        ((VECTOR, THREE), (VECTOR, TORQUES), "takes Box"),
        ((VECTOR, TORQUES), (VECTOR, spaces.Box(-1, 1, (2,))), "actions are Box"),
    ],
)
def test_a_checkpoint_for_another_environment_is_refused_before_anything_is_stored(db, load, trained, given, message):
    with pytest.raises(rollbook.Error, match=f"agent.zip was trained for another environment.*{message}"):
        db.record(RandomObservationEnv(*given), load(tiny_model("PPO", RandomObservationEnv(*trained))))
    assert not list(db.path.glob("runs/*"))


def test_a_refusal_names_the_wrappers_of_the_zoo(db, load, tmp_path):
    model = tiny_model("PPO", RandomObservationEnv(spaces.Box(0, 1, (9,))))
    write_zoo_config(tmp_path, env_wrapper="sb3_contrib.common.wrappers.TimeFeatureWrapper", gamma=0.9)
    with pytest.raises(rollbook.Error, match=r"wrapped in sb3_contrib.common.wrappers.TimeFeatureWrapper: do the same"):
        db.record("CartPole-v1", load(model))
    write_zoo_config(tmp_path, env_wrapper="- stable_baselines3.common.atari_wrappers.AtariWrapper", frame_stack=4)
    with pytest.raises(rollbook.Error, match="AtariWrapper, which cannot be applied here"):
        db.record("CartPole-v1", load(model))


def test_observations_are_checked_where_no_space_is_known(load):
    env, model = kind("dqn")
    policy = load(model)
    policy._check_spaces(None, None)
    seen = plain_loop(env, lambda observation: 0, 0)["observation"]
    assert_same(policy(seen).action, model.predict(seen, deterministic=True)[0])
    for wrong in (np.zeros((2, 4)), np.zeros(3), {"a": seen}):
        with pytest.raises(rollbook.Error, match="another environment"):
            policy(wrong)


@pytest.mark.parametrize("name", ["ppo", "ppo gaussian", "dqn", "sac", "td3"])
def test_a_diverged_network_is_named(db, load, name):
    env, model = kind(name)
    model.policy.load_from_vector(model.policy.parameters_to_vector() * np.nan)
    with pytest.raises(rollbook.Error, match="episode 0, step 0: the network gave NaN"):
        db.record(env, load(model))


def test_the_run_names_its_checkpoint_and_settings(db, load, tmp_path):
    env, model = kind("ppo")
    db.record(env, load(model))
    assert db.sql("select checkpoint, policy from runs").fetchall() == [
        (str(tmp_path / "agent.zip"), "load_sb3(agent.zip, normalize=False, deterministic=True)")
    ]


def test_it_can_be_sent_to_a_process_that_lacks_its_files(load, tmp_path):
    wrapped = VecNormalize(DummyVecEnv([lambda: RandomObservationEnv(VECTOR, TORQUES)]))
    wrapped.obs_rms.mean[:] = 1
    model = tiny_model("SAC", wrapped, use_sde=True)
    seen = np.float32([[0.1, 0.2, 0.3]])
    (tmp_path / "job").write_bytes(cloudpickle.dumps((load(model, normalize=wrapped), seen)))
    (tmp_path / "agent.zip").unlink()
    script = "import pickle; policy, seen = pickle.load(open('job', 'rb')); print(policy(seen).action.tolist())"
    want = model.predict(wrapped.normalize_obs(seen), deterministic=True)[0]
    assert python("-c", script, cwd=tmp_path).stdout.strip() == str(want.tolist())


def test_the_libraries_are_imported_late_and_named_when_missing():
    script = (
        "import sys; from rollbook import load_sb3; print({'torch', 'gymnasium', 'stable_baselines3'} & {*sys.modules})"
        "; sys.modules['stable_baselines3'] = None; load_sb3('agent.zip')"
    )
    done = python("-c", script, check=False)
    assert done.stdout == "set()\n" and "pip install 'rollbook[sb3]'" in done.stderr


RELU = {"activation_fn": torch.nn.ReLU, "net_arch": {"pi": [256, 256], "vf": [256, 256]}}
PUBLISHED = [
    ("PPO", "sb3-ppo-cartpole/CartPole-v1.zip", "CartPole-v1", {}, 500.0),
    ("DQN", "sb3-dqn-cartpole/CartPole-v1.zip", "CartPole-v1", {"net_arch": [256, 256]}, 500.0),
    ("PPO", "sb3-ppo-lunarlander/LunarLander-v2.zip", "LunarLander-v3", {}, 228.4),
    ("SAC", "sb3-sac-pendulum/Pendulum-v1.zip", "Pendulum-v1", {"net_arch": [64, 64], "use_sde": True}, -145.2),
    ("PPO", "sb3-ppo-hopper/Hopper-v3.zip", "Hopper-v5", RELU, 2440.7),
]


@pytest.mark.parametrize(("algorithm", "file", "env_id", "policy_kwargs", "mean"), PUBLISHED)
def test_published_agents(db, algorithm, file, env_id, policy_kwargs, mean):
    path, env = real(file), gym.make(env_id)
    run = db.record(env_id, rollbook.load_sb3(path), episodes=5, seed=0)
    # Contacts amplify the last bit of a matrix product, which differs from one processor to another.
    assert np.mean([episode.total_reward for episode in run]) == pytest.approx(mean, rel=0.02)

    options = {"PPO": {}, "DQN": {"buffer_size": 1}, "SAC": {"buffer_size": 1, "use_sde": True}}[algorithm]
    model = getattr(sb3, algorithm)("MlpPolicy", env, device="cpu", policy_kwargs=dict(policy_kwargs), **options)
    with zipfile.ZipFile(path) as archive:
        model.policy.load_state_dict(torch.load(io.BytesIO(archive.read("policy.pth")), map_location="cpu"))
    if "hopper" not in file:
        return assert_as_predict(run, env, model)
    with path.with_name("vecnormalize.pkl").open("rb") as pickled:
        normalizer = WithoutGym(pickled).load()
    assert_as_predict(run, env, model, normalizer.normalize_obs)
    unnormalised = db.record(env_id, rollbook.load_sb3(path, normalize=False), episodes=5, seed=0)
    assert np.mean([episode.total_reward for episode in unnormalised]) == pytest.approx(64, abs=3)


class WithoutGym(pickle.Unpickler):
    def find_class(self, module, name):
        if module.startswith(("gym.", "numpy.random")):
            return type(name, (), {"__init__": lambda *_: None, "__setstate__": lambda *_: None})
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def test_a_critic_is_judged_in_the_discount_and_the_units_that_it_was_trained_in(db, tmp_path):
    """Each reward is 1 and the discount is a half, so the return is 2. Halved rewards make that a value of 1."""
    env = VecNormalize(DummyVecEnv([RandomObservationEnv]), norm_obs=False)
    env.ret_rms.var = np.float64(4)
    model = sb3.A2C("MlpPolicy", env, gamma=0.5)
    torch.nn.init.zeros_(model.policy.value_net.weight), torch.nn.init.ones_(model.policy.value_net.bias)
    model.save(tmp_path / "agent.zip")
    policy = rollbook.load_sb3(tmp_path / "agent.zip", normalize=env)
    own, other = (
        db.record(RandomObservationEnv(steps=9), policy, max_steps=6),
        db.record(RandomObservationEnv(steps=9), "random", max_steps=6),
    )
    db.derive(other, policy, name="new")
    assert own[0]["value"].tolist() == [1] * 6
    for run, column in ((own, None), (other, "derived.new.probs")):
        [row] = rollbook.analysis.diagnostics(run, column=column).to_pylist()
        assert [row[name] for name in ("value", "realised_return", "value_rmse")] == pytest.approx([2, 2, 0], abs=1e-6)
