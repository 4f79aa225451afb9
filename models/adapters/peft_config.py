"""PEFT's adapter_config.json: what is refused, which modules are adapted, and each one's rank and scale."""

import re
from contextlib import suppress
from math import sqrt
from typing import Any, NamedTuple

from ..config import Config

_MERGE = "Merge the adapter into its model with peft's merge_and_unload, and give the result as model.path."
# These are read here, or bear only on training. Any other key must be switched off: PEFT adds a variant most months.
_KNOWN = frozenset(
    """
    peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules exclude_modules layers_to_transform
    layers_pattern modules_to_save init_lora_weights bias task_type auto_mapping base_model_name_or_path revision
    peft_version inference_mode lora_dropout fan_in_fan_out megatron_config megatron_core qalora_group_size eva_config
    loftq_config corda_config lora_ga_config runtime_config ensure_weight_tying target_parameters
    """.split()  # noqa: SIM905
)
_VARIANTS = {
    "use_dora": "DoRA",
    "lora_bias": "A bias",
    "alora_invocation_tokens": "Activated LoRA",
}
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_WRAPPED = ".base_layer"
# The parameters of a module that stacks experts, with the last first: PEFT wraps the module once for each in turn.
_STACKS = (("down_proj",), ("gate_up_proj", "up_proj"))


class Target(NamedTuple):
    """A module or a parameter, by its name in transformers, which the config's patterns refer to."""

    name: str
    is_parameter: bool = False


class PeftConfig:
    def __init__(self, config: Config) -> None:
        self._config = config
        if str(config.get("peft_type")).upper() != "LORA":
            config.refuse("peft_type", f"Only LORA adapters can be run. {_MERGE}")
        for key in sorted(config.keys() - _KNOWN):
            if config[key]:
                config.refuse(key, f"{_VARIANTS.get(key, 'That')} is beyond plain LoRA. {_MERGE}")
        if config.get("bias") not in (None, "none"):
            config.refuse("bias", f"Trained biases are beyond plain LoRA. {_MERGE}")
        if config.get("init_lora_weights") not in (None, *_INITS_THAT_KEEP_THE_BASE):
            advice = "Save it with peft's path_initial_model_for_weight_conversion, or merge it into its model."
            config.refuse("init_lora_weights", f"It may have changed the base's weights. {advice}")
        if config.get("task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
            config.refuse("task_type", "Use an adapter that was trained to generate text.")
        for key in ("rank_pattern", "alpha_pattern"):
            self._check_patterns(key, list(config.section(key)))
        for key in ("target_modules", "exclude_modules", "layers_pattern", "target_parameters"):
            self._check_patterns(key, _listed(config.get(key)))
        self._names = {key: _names(config.get(key)) for key in ("target_modules", "exclude_modules")}
        self._parameters = frozenset(_listed(config.get("target_parameters")))
        self._layers = config.integers("layers_to_transform")
        self.base = str(config.get("base_model_name_or_path") or "")

    def target(self, wrapper: str) -> Target:
        """What the pair under this name adapts. The name of a parameter's pair gives only its module."""
        module, depth = wrapper.replace(_WRAPPED, ""), wrapper.count(_WRAPPED)
        kinds = _STACKS if module.endswith(".experts") else (("weight",),)
        named = [[name for own in kind if _matches(self._parameters, name := f"{module}.{own}")] for kind in kinds]
        parameters = [names[0] for names in named if names]
        return Target(parameters[depth], is_parameter=True) if depth < len(parameters) else Target(wrapper)

    def swaps_stacks(self, transposed: bool) -> bool:
        """Whether this version of PEFT takes stacked experts' outputs for their inputs. 0.19.0 always does."""
        if not (version := re.match(r"(\d+)\.(\d+)\.(\d+)", str(self._config.get("peft_version")))):
            advice = "The experts' matrices are square, and versions of peft lay their adapters out differently."
            self._config.refuse("peft_version", f'{advice} Give the version that trained it, such as "0.17.1".')
        numbers = tuple(map(int, version.groups()))
        return numbers == (0, 19, 0) or (numbers < (0, 19, 0) and not transposed)

    def adapts(self, target: Target) -> bool:
        """Whether it is targeted, as PEFT decides it."""
        module, targets = target.name, self._names["target_modules"]
        if target.is_parameter:
            return _matches(self._parameters, module)
        if _matches(self._names["exclude_modules"], module):
            return False
        if not targets or targets == "all-linear":  # PEFT chooses by family, so go by the tensors
            targets = frozenset([module.rpartition(".")[2]])
        if isinstance(targets, str) or module in targets or not self._layers:
            return _matches(targets, module)
        stacks = _listed(self._config.get("layers_pattern")) or ["[^.]*"]
        layer = next(filter(None, (re.search(rf"(?:^|\.)(?:{stack})\.(?P<n>\d+)\.", module) for stack in stacks)), None)
        return _matches(targets, module) and layer is not None and int(layer["n"]) in self._layers

    def rank(self, module: str) -> int:
        patterns, key = self._pattern("rank_pattern", module)
        return patterns.integer(key) if key else self._config.integer("r", 8)

    def scale(self, module: str) -> float:
        patterns, key = self._pattern("alpha_pattern", module)
        alpha = patterns.number(key) if key else self._config.number("lora_alpha", 8)
        return alpha / (sqrt(self.rank(module)) if self._config.flag("use_rslora") else self.rank(module))

    def _pattern(self, name: str, module: str) -> tuple[Config, str | None]:
        """A section of patterns, and its first key that matches the end of the module's name."""
        patterns = self._config.section(name)
        return patterns, next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)

    def _check_patterns(self, key: str, patterns: list[Any]) -> None:
        with suppress(re.error, TypeError):
            list(map(re.compile, patterns))
            return
        self._config.refuse(key, "It must hold modules' names or regular expressions.")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def _names(value: Any) -> str | frozenset[str]:
    return value if isinstance(value, str) else frozenset(_listed(value))


def _matches(names: str | frozenset[str], module: str) -> bool:
    """As in PEFT, a string is a regular expression for the whole name, and a list holds suffixes."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    parts = module.split(".")
    return any(".".join(parts[first:]) in names for first in range(len(parts)))
