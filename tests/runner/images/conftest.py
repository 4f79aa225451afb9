import pytest

from tests.jobs import Jobs
from tests.towers import picture, tiny_vision_checkpoint


@pytest.fixture(scope="session")
def seeing_model(tmp_path_factory):
    return tiny_vision_checkpoint(tmp_path_factory.mktemp("seeing"), max_position_embeddings=512)


@pytest.fixture
def jobs(tmp_path, seeing_model):
    """Its rows lie in `data`, beside the pictures 0.png to 3.png, which have one size. `blind` has no tower."""
    jobs = Jobs(tmp_path)
    jobs.blind, jobs.model, jobs.data = jobs.model, seeing_model, tmp_path / "data"
    jobs.data.mkdir()
    jobs.input = jobs.data / "rows.jsonl"
    for seed in range(4):
        picture(50, 30, seed).save(jobs.data / f"{seed}.png")
    return jobs
