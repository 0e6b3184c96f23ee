"""Runs policies in environments (record, sweep, derive, render, branch), and copies or adds to stored episodes.

It may import `schema`. `rollbook` exports what is public here, and the modules are internal.
"""
