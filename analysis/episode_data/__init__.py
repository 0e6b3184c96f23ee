"""Prepares stored columns for drawing and diagnostics: series, labelled grids, image layouts, ranges, the step axis.

It may import `schema`.
"""
