import pytest

from tests.support.cloud import pretended_cloud


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("GCS_BUCKET", "my-bucket")
    monkeypatch.setenv("TOOLKIT_CACHE", str(tmp_path / "cache"))
    with pretended_cloud(tmp_path / "cloud", monkeypatch) as cloud:
        yield cloud
