import gc

import pytest

from tests.jobs import Jobs


@pytest.fixture
def jobs(tmp_path):
    gc.freeze()  # a job ends with a collection, which need not go through all that other tests have imported
    yield Jobs(tmp_path)
    gc.unfreeze()
