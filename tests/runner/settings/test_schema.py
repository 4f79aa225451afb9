"""Every key says what it affects, and the schema agrees with conf/ and with the first release."""

from dataclasses import MISSING, dataclass, fields, is_dataclass

import hydra
import pytest
import yaml
from omegaconf import OmegaConf

from paddlewheel.ops import SetupError
from paddlewheel.runner.settings.config import KEYS, SECTIONS, JobConfig, build
from paddlewheel.runner.settings.device import DeviceSettings
from paddlewheel.runner.settings.keys import UNSET, Affects, keys_of
from paddlewheel.runner.settings.sampling import SamplingParams
from paddlewheel.runner.speculation import SpeculationSettings
from tests.jobs import MAIN

CONF = MAIN.with_name("conf")
FIRST_RELEASE = MAIN.parent / "tests/runner/job/format-1/config.yaml"


def leaves(config):
    sections = {name: keys if isinstance(keys, dict) else {"": keys} for name, keys in config.items()}
    return {f"{name}.{key}".rstrip("."): value for name, keys in sections.items() for key, value in keys.items()}


@pytest.fixture(scope="module")
def shipped():
    with hydra.initialize_config_dir(str(CONF), version_base="1.3"):
        return leaves(OmegaConf.to_container(hydra.compose("config")))


def test_a_key_that_does_not_say_what_it_affects_is_refused():
    @dataclass
    class WithTypicalP(SamplingParams):
        typical_p: float = 1.0

    with pytest.raises(TypeError, match=r"WithTypicalP\.typical_p must say what it affects"):
        keys_of(WithTypicalP)


def test_every_field_of_every_section_is_a_key_that_says_what_it_affects():
    sections = {it.type for it in fields(JobConfig) if is_dataclass(it.type)} | {DeviceSettings, SpeculationSettings}
    names = {f"{section.NAME}.{it.name}" for section in sections for it in fields(section)}
    python_only = {"device.own_target", "device.backend", "input.tables", "input.spill", "model.sees_images"}
    assert names - KEYS.keys() == python_only | {"input.stash"}
    assert all(isinstance(key.affects, Affects) for key in KEYS.values())


def test_conf_has_the_schemas_keys_and_defaults_and_no_others(shipped):
    defaults = {"dry_run": JobConfig.dry_run}
    for section in SECTIONS:
        required = {it.name: shipped[f"{section.NAME}.{it.name}"] for it in fields(section) if _is_required(it)}
        defaults |= leaves({section.NAME: section(**required).values()})
    assert {name: value for name, value in shipped.items() if not name.endswith(("_target_", "_convert_"))} == defaults


def _is_required(field):
    return field.default is MISSING and field.default_factory is MISSING


def test_every_key_is_the_first_releases_or_says_what_its_absence_means(shipped):
    """A failure here means that stored sweeps would lose their folders. Give a new key `absent_means=its default`."""
    released = leaves(yaml.safe_load(FIRST_RELEASE.read_text()))
    added = {name: key.absent_means for name, key in KEYS.items() if key.absent_means is not UNSET}
    first = {name: key.first_default for name, key in KEYS.items() if key.first_default is not UNSET}
    del added["questions"], added["steps"]  # empty, they have no leaves
    added["sampling.choice_floor"] = SamplingParams.choice_floor  # a stored sweep goes on with its absent value
    assert shipped == released | added | dict.fromkeys(first)
    assert first.items() <= released.items() and added.keys().isdisjoint(released)


def test_a_key_that_is_stored_as_another_names_one_that_job_json_holds():
    others = [KEYS[f"{name.partition('.')[0]}.{key.stored_as}"] for name, key in KEYS.items() if key.stored_as]
    assert others and all(other.affects is Affects.ANSWERS and not other.stored_as for other in others)


def test_a_field_that_only_python_sets_is_no_key_of_the_config():
    with pytest.raises(SetupError, match=r"There is no setting called device\.backend"):
        build(DeviceSettings, {"backend": "cpu"}, "device")
