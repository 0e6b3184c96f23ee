import os

import pytest
from hypothesis import HealthCheck, settings

import rollbook
from support import blocks_of

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--full-faults", action="store_true", help="Run the whole fault suite, not its quick slice.")


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that two processes end together."""
    items.sort(key=lambda item: item.path.name not in ("test_racing.py", "test_workflows.py"))


@pytest.fixture(autouse=True)
def gpu(request):
    """A test marked `cuda` gets the real device if there is one, and else a pretend one."""
    mark = request.node.get_closest_marker("cuda")
    if mark is None or pytest.importorskip("torch").cuda.is_available():
        yield
        return
    if mark.kwargs.get("real"):
        pytest.skip("needs a real CUDA device")
    import pretend_gpu

    with pretend_gpu.installed():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def user_cache(tmp_path, monkeypatch):
    """Keeps the cache of read-only databases out of the real home folder."""
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "user-cache")
    return tmp_path / "user-cache"


@pytest.fixture(params=[1, None], ids=["tiny blocks", "usual blocks"])
def any_blocks(request):
    with blocks_of(request.param):
        yield


@pytest.fixture
def db(tmp_path):
    with rollbook.open(tmp_path / "lab") as database:
        yield database
