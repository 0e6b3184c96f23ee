"""Makes and describes environments, with an adapter for each kind.

It may import `schema`, `policies`, `seats` and `seeding`.
"""
