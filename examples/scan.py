"""Record a purely functional simulator: gymnax's CartPole, stepped inside jax.lax.scan.

rollbook cannot see a compiled loop, so the loop returns its [T, N, ...] arrays and `add_rollout` cuts them into
episodes. It needs the package gymnax.
"""

import gymnax
import jax

import rollbook

NUM_ENVS, STEPS, ROLLOUTS = 64, 100, 5
env, params = gymnax.make("CartPole-v1")


def step(carry, key):
    observation, state = carry
    action_key, step_key = jax.random.split(key)
    logits = 10 * observation[:, 2:3] * jax.numpy.array([-1.0, 1.0])  # Push towards the side that the pole leans to.
    action = jax.random.categorical(action_key, logits)
    keys = jax.random.split(step_key, NUM_ENVS)
    after, state, reward, terminated, truncated, info = jax.vmap(env.step, (0, 0, 0, None))(keys, state, action, params)
    row = {"observation": observation, "action": action, "reward": reward, "logits": logits}
    ending = {"terminated": terminated, "truncated": truncated, "final_observation": info["final_observation"]}
    return (after, state), row | ending


@jax.jit
def rollout(carry, key):
    return jax.lax.scan(step, carry, jax.random.split(key, STEPS))


reset_key, *keys = jax.random.split(jax.random.key(0), 1 + ROLLOUTS)
carry = jax.vmap(env.reset, (0, None))(jax.random.split(reset_key, NUM_ENVS), params)

with rollbook.open("lab") as db:
    with db.writer() as writer:
        for key in keys:
            carry, arrays = rollout(carry, key)
            writer.add_rollout(**arrays)  # Episodes carry over from one call to the next.
    print(writer.run)
