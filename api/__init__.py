"""Record a policy once. Ask anything later, without the environment, the policy or torch.

This folder holds `Database` and the command line, which call `schema`, `recorder` and `analysis`. The public names
are listed in __init__.pyi and described in docs/api.md. Each is imported on first use, so that a program loads only
the libraries it needs. Every module is internal except `rollbook.analysis`.
"""

import lazy_loader

__version__ = "0.3.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
