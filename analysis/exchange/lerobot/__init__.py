"""LeRobot datasets of version 2.0, 2.1 and 3.0. `reader` imports them, and `writer` exports them.

`listing` reads what the folder `meta` lists, `tables` the Parquet files, and `videos` the cameras. `features` says
which column each feature becomes, and `episodes` puts them together. The writer's parts are `naming` and
`video_writing`.
"""
