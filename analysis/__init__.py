"""Statistics, heatmaps and videos, from stored data alone. The names in `__all__` are public."""

from typing import TYPE_CHECKING

from ..schema.lazy import lazy_attributes

__all__ = ["Heatmap", "Line", "Mask", "Picture", "heatmap", "snapshots", "summary", "video", "videos"]

if TYPE_CHECKING:
    from .batch import videos
    from .filming import video
    from .heatmaps import heatmap
    from .panels import Heatmap, Line, Mask, Picture
    from .statistics import summary
    from .stills import snapshots
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Heatmap": ".panels",
            "Line": ".panels",
            "Mask": ".panels",
            "Picture": ".panels",
            "heatmap": ".heatmaps",
            "snapshots": ".stills",
            "summary": ".statistics",
            "video": ".filming",
            "videos": ".batch",
        },
    )


def __dir__() -> list[str]:
    return __all__
