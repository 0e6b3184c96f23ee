"""Captures scenes from MuJoCo: while a simulator is recorded, or afterwards from what its episodes hold."""
