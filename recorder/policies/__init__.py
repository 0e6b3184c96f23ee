"""The kinds of policy: functions, "random", torch modules with saliency maps, and Stable-Baselines3 agents.

`interface` says what users may give, and `dispatch` adapts each kind to the one protocol, which is in `turns`.
It may import `schema`, `seats` and `seeding`. torch is imported only when a policy needs it.
"""
