import pytest
from hypothesis import settings

import support.commands  # noqa: F401  It restores SIGINT, which a background job ignores.
from gazedata import GazekitError
from gazedata.faces import open_finder
from support.rendered import rendered_shards

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GAZEKIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def finder(private_cache):
    try:
        return open_finder()
    except GazekitError as error:
        if not str(error).startswith("Cannot fetch"):
            raise
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def people(tmp_path_factory):
    """Shards of four rendered people, p00 to p03, with 12 faces of 32 px each."""
    return rendered_shards(tmp_path_factory.mktemp("people"))


@pytest.fixture(scope="session")
def strangers(tmp_path_factory):
    """Other people with the same names."""
    return rendered_shards(tmp_path_factory.mktemp("strangers"), subjects=3, frames=5, seed=1)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """Rendered Gaze360: rec_001 is val, rec_002 is test, and the other two train."""
    return rendered_shards(tmp_path_factory.mktemp("recordings"), "gaze360", frames=20)


@pytest.fixture(scope="session")
def head_run(tmp_path_factory, strangers):
    import gazetrain

    out = tmp_path_factory.mktemp("head")
    return gazetrain.pretrain_head(strangers, out, trunk="resnet18", init="none", epochs=1)
