import pytest


@pytest.fixture
def full(request):
    return request.config.getoption("--full-faults")
