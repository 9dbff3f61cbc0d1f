import pytest

from toolkit.runs.folder import RunFolder


@pytest.fixture(params=["tmp_path", "s3_url", "gcs_url"])
def root(request):
    """An empty place in each kind of store."""
    return str(request.getfixturevalue(request.param))


@pytest.fixture
def folder(root):
    return RunFolder(f"{root}/run")
