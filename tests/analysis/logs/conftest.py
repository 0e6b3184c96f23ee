import pytest


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Writes files, given by path, in the working folder."""
    monkeypatch.chdir(tmp_path)

    def write(texts):
        for path, text in texts.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_bytes(text.encode())

    return write
