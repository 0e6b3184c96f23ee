"""Statistics, figures and videos, from stored data alone. The names in `__all__` are public."""

from typing import TYPE_CHECKING

from ..schema.lazy import lazy_attributes

__all__ = [
    "Heatmap",
    "Line",
    "Mask",
    "Picture",
    "action_use",
    "aggregate",
    "diagnostics",
    "disagreement",
    "entropy",
    "heatmap",
    "interval_plot",
    "kl",
    "learning_curve",
    "paired_difference",
    "performance_profile",
    "probability_of_improvement",
    "profile_plot",
    "report",
    "return_distribution",
    "returns_to_go",
    "snapshots",
    "summary",
    "top_clusters",
    "video",
    "videos",
    "visitation_map",
]

if TYPE_CHECKING:
    from .aggregates import aggregate, performance_profile
    from .batch import videos
    from .behaviour import action_use, diagnostics
    from .comparisons import paired_difference, probability_of_improvement
    from .filming import video
    from .heatmaps import heatmap
    from .information import disagreement, entropy, kl, returns_to_go, top_clusters
    from .panels import Heatmap, Line, Mask, Picture
    from .plots import interval_plot, learning_curve, profile_plot, return_distribution
    from .site.build import report
    from .statistics import summary
    from .stills import snapshots
    from .visitation import visitation_map
else:
    __getattr__ = lazy_attributes(
        __name__,
        {
            "Heatmap": ".panels",
            "Line": ".panels",
            "Mask": ".panels",
            "Picture": ".panels",
            "action_use": ".behaviour",
            "aggregate": ".aggregates",
            "diagnostics": ".behaviour",
            "disagreement": ".information",
            "entropy": ".information",
            "heatmap": ".heatmaps",
            "interval_plot": ".plots",
            "kl": ".information",
            "learning_curve": ".plots",
            "paired_difference": ".comparisons",
            "performance_profile": ".aggregates",
            "probability_of_improvement": ".comparisons",
            "profile_plot": ".plots",
            "report": ".site.build",
            "return_distribution": ".plots",
            "returns_to_go": ".information",
            "snapshots": ".stills",
            "summary": ".statistics",
            "top_clusters": ".information",
            "video": ".filming",
            "videos": ".batch",
            "visitation_map": ".visitation",
        },
    )


def __dir__() -> list[str]:
    return __all__
