from . import analysis as analysis
from .analysis.exchange.torch_dataset import TorchDataset as TorchDataset
from .database import Database as Database, open as open
from .recorder.policies.chunked import chunked as chunked
from .recorder.policies.interface import Context as Context, batched as batched, joint as joint
from .recorder.policies.sb3.policy import load_sb3 as load_sb3
from .recorder.policies.torch_policy import TorchPolicy as TorchPolicy
from .recorder.policies.turns import Decision as Decision
from .schema.episode import Episode as Episode
from .schema.errors import DataWarning as DataWarning, Error as Error
from .schema.run import Run as Run
from .schema.write.writer import Writer as Writer
from .training import sb3_callback as sb3_callback

__version__: str
