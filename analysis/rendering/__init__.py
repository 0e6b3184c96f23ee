"""Videos and snapshots, composed of panels.

`panels` says what to show, a painter (in `images`, `charts` or `texts`) draws one panel, `montage` lays the painters
out, and `encoders` writes the result. A "picture" is one image of a video. A "frame" is what the environment rendered.

It may import `schema`, `episode_data` and `plots`.
"""
