"""Draws stored scenes. Only the process that `drawing` starts imports MuJoCo."""
