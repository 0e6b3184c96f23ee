"""Statistics, heatmaps and videos, from stored data alone. The names in `__all__` are public."""

from typing import TYPE_CHECKING

from ..schema.lazy import lazy_attributes

__all__ = ["Heatmap", "Line", "Picture", "heatmap", "summary", "video"]

if TYPE_CHECKING:
    from .filming import video
    from .heatmaps import heatmap
    from .panels import Heatmap, Line, Picture
    from .statistics import summary
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Heatmap": ".panels",
            "Line": ".panels",
            "Picture": ".panels",
            "heatmap": ".heatmaps",
            "summary": ".statistics",
            "video": ".filming",
        },
    )


def __dir__() -> list[str]:
    return __all__
