from .exchange.column_stats import column_stats as column_stats
from .exchange.quality import quality as quality
from .logs.reading import read_scores as read_scores
from .plots.curves import learning_curve as learning_curve
from .plots.heatmaps import heatmap as heatmap
from .plots.scores import (
    interval_plot as interval_plot,
    profile_plot as profile_plot,
    return_distribution as return_distribution,
)
from .plots.setting_grid import grid_plot as grid_plot
from .plots.visitation import visitation_map as visitation_map
from .rendering.panels import (
    Heatmap as Heatmap,
    Line as Line,
    Mask as Mask,
    Picture as Picture,
    Plan as Plan,
    Text as Text,
    View as View,
)
from .rendering.snapshots import snapshots as snapshots
from .rendering.video import video as video
from .rendering.video_batch import videos as videos
from .scenes.drawing import draw as draw
from .stats.aggregates import aggregate as aggregate, performance_profile as performance_profile
from .stats.comparisons import (
    difference as difference,
    paired_difference as paired_difference,
    probability_of_improvement as probability_of_improvement,
)
from .stats.diagnostics import action_use as action_use, diagnostics as diagnostics
from .stats.information import (
    disagreement as disagreement,
    entropy as entropy,
    kl as kl,
    returns_to_go as returns_to_go,
    top_clusters as top_clusters,
)
from .stats.paper_tables import paper_table as paper_table
from .stats.power import episodes_needed as episodes_needed
from .stats.predictors import predictors as predictors
from .stats.run_diff import diff as diff
from .stats.summaries import summary as summary
from .web.report import report as report
