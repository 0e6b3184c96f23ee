"""Loads a Stable-Baselines3 agent as a policy.

`policy` is the entry point, and `agent` the policy. `archive` reads the zip, `network` rebuilds the network, `inputs`
prepares observations, and `decisions` picks actions. It may import `policies`, and whatever `policies` may.
"""
