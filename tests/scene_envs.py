"""MuJoCo environments for the tests of scenes, and the simulator's own pictures to compare with."""

import functools
import gc

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from loky import ProcessPoolExecutor

from rollbook import analysis

MODEL = """
<mujoco>
  <option timestep="0.02"/>
  <visual><quality shadowsize="512"/></visual>
  <asset>
    <texture name="sky" type="skybox" builtin="gradient" rgb1=".4 .6 .9" rgb2="0 0 0" width="16" height="96"/>
    <texture name="grid" type="2d" builtin="checker" rgb1=".9 .9 .9" rgb2=".2 .3 .4" width="32" height="32"/>
    <material name="grid" texture="grid" texrepeat="4 4" reflectance=".2"/>
    <mesh name="wedge" vertex="0 0 0  .6 0 0  0 .4 0  0 0 .5"/>
    <hfield name="hills" nrow="6" ncol="6" size=".8 .8 .6 .05"/>
  </asset>
  <worldbody>
    <light pos="0 0 3" dir="0 0 -1" mode="targetbody" target="cart"/>
    <geom type="plane" size="3 3 .1" material="grid"/>
    <geom name="hills" type="hfield" hfield="hills" pos="0 1.2 .1" rgba=".3 .7 .3 1" contype="0" conaffinity="0"/>
    <site name="goal" size=".2" rgba="1 0 0 1"/>
    <camera name="above" pos="0 -2 2.5" xyaxes="1 0 0 0 .8 .6"/>
    <camera name="aimed" pos="2 -1 1" mode="targetbodycom" target="cart"/>
    <body name="cart" pos="0 0 .4">
      <joint name="x" type="slide" axis="1 0 0"/>
      <geom name="cart" type="box" size=".3 .2 .1" pos="0 0 .01"/>
      <geom type="sphere" size=".5" group="3"/>
      <camera name="chase" pos="0 -2.5 .4" xyaxes="1 0 0 0 0 1" mode="trackcom"/>
      <camera name="riding" pos="-1.2 0 .6" xyaxes="0 -1 0 .4 0 .9"/>
      <body name="pole" pos="0 0 .2">
        <joint name="tilt" axis="0 1 0"/>
        <geom type="mesh" mesh="wedge" rgba=".9 .8 .1 1" contype="0" conaffinity="0"/>
      </body>
    </body>
  </worldbody>
  <actuator><velocity joint="x" kv="2000"/></actuator>
</mujoco>
"""


class Changing(gym.Env):
    """Its goal, sizes and terrain change at each reset, and its colour and a hill on each step. It lasts 3 to 5."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,), float), spaces.Box(-1, 1, (1,))

    def __init__(self, camera_name=None, render_mode="rgb_array", xml=MODEL):
        import mujoco
        from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer

        self.mujoco, self.render_mode, self.model = mujoco, render_mode, mujoco.MjModel.from_xml_string(xml)
        self.data = mujoco.MjData(self.model)
        view = {"distance": 4.0, "lookat": np.zeros(3), "elevation": -30}
        self.mujoco_renderer = MujocoRenderer(self.model, self.data, view, 120, 90, camera_name=camera_name)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.mujoco.mj_resetData(self.model, self.data)
        self.model.site("goal").pos = self.np_random.uniform([-1, -1, 0.3], [1, 0, 1])
        self.model.site_sameframe[:] = 0
        self.model.geom("cart").size = self.np_random.uniform(0.1, 0.5, 3)
        self.model.geom("cart").rgba = 0.5, 0.5, 0.5, 1
        self.model.hfield_data[:] = self.np_random.random(36)
        self.left = self.np_random.integers(3, 6)
        return self._observed(), {}

    def step(self, action):
        self.data.ctrl[:], self.left = 3 * action, self.left - 1
        self.mujoco.mj_step(self.model, self.data, 3)
        self.model.geom("cart").rgba[:3] = self.np_random.random(3)
        self.model.hfield_data[:12] = self.left % 2
        return self._observed(), 1.0, not self.left, False, {}

    def _observed(self):
        self.mujoco.mj_forward(self.model, self.data)
        return self.data.qpos.copy()

    def render(self):
        self.mujoco_renderer.render("rgb_array")  # The viewer exists from the first call on.
        self.mujoco.mjr_uploadHField(self.model, self.mujoco_renderer.viewer.con, 0)
        return self.mujoco_renderer.render("rgb_array")

    def close(self):
        self.mujoco_renderer.close()


class Rebuilt(Changing):
    """At the reset with seed 1, one item of its model gets another value."""

    def __init__(self, *change):
        red = '<texture name="red" type="2d" builtin="flat" rgb1="1 0 0" width="4" height="4"/>'
        super().__init__(xml=MODEL.replace("<material", f"{red}<material"))
        self.change = change

    def reset(self, seed=None, options=None):
        name, index, value = self.change
        if seed == 1:
            getattr(self.model, name)[index] = value
        return super().reset(seed)


@functools.cache
def with_opengl():
    """A process to render in, so that the tests' own never loads OpenGL."""
    settings = {"MUJOCO_GL": "osmesa", "PYOPENGL_PLATFORM": "osmesa", "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18"}
    return ProcessPoolExecutor(1, env=settings, timeout=30)


def _replayed(make, episodes, steps):
    gc.collect()  # An earlier environment that freed its OpenGL context later would spoil this one's pictures.
    env = make()
    for position, (seed, actions) in enumerate(episodes):
        env.reset(seed=seed)
        wanted = steps if position == len(episodes) - 1 else ()
        pictures = [env.render()] if 0 in wanted else []
        for t, action in enumerate(actions, 1):
            env.step(action)
            pictures += [env.render()] if t in wanted else []
    env.close()
    return pictures


def rendered(make, episodes, steps):
    """The simulator's own pictures at some steps of the last of these episodes, in a plain loop."""
    return with_opengl().submit(_replayed, make, [(one.seed, one["action"]) for one in episodes], steps).result()


def difference(first, second):
    assert first.shape == second.shape and second.std() > 5
    return np.abs(first.astype(int) - second).mean()


def assert_drawn_as_rendered(make, episodes, steps=None, most=0.05, **options):
    steps = range(len(episodes[-1]) + 1) if steps is None else steps
    for t, picture in zip(steps, rendered(make, episodes, steps), strict=True):
        assert difference(analysis.draw(episodes[-1], t, **options), picture) < most, t


def own_picture(model, qpos):
    """As Brax and Playground render: from the joint positions, with MuJoCo's default camera."""
    import mujoco

    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_forward(model, data)
    with mujoco.Renderer(model, 240, 320) as renderer:
        renderer.update_scene(data)
        return renderer.render()
