"""What the runner has done so far. These counters depend on the speed settings, so no result holds one."""

from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

Counters = TypeVar("Counters", bound="Statistics")


@dataclass(slots=True)
class Acceptance:
    drafted: int = 0
    accepted: int = 0

    @property
    def rate(self) -> float:
        return self.accepted / self.drafted if self.drafted else 0.0


@dataclass
class Statistics:
    prompt_tokens: int = 0  # summed over the results that did not fail
    cached_prompt_tokens: int = 0  # those of them that came from the prefix cache
    generated_tokens: int = 0
    computed_tokens: int = 0  # positions that went through the target model or its encoder, for whatever reason
    encoded_image_tokens: int = 0  # that the vision tower made
    steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0  # that the target checked
    accepted_tokens: int = 0
    generating_steps: int = 0  # a step counts once for each sequence that gained tokens in it
    by_drafter: dict[str, Acceptance] = field(default_factory=lambda: defaultdict(Acceptance))
    by_position: list[Acceptance] = field(default_factory=list)

    def count_draft(self, drafters: Sequence[str], accepted: int) -> None:
        """Record a checked draft, given who proposed each of its tokens."""
        self.drafted_tokens += len(drafters)
        self.accepted_tokens += accepted
        self.by_position += [Acceptance() for _ in range(len(drafters) - len(self.by_position))]
        for position, drafter in enumerate(drafters):
            for acceptance in (self.by_position[position], self.by_drafter[drafter]):
                acceptance.drafted += 1
                acceptance.accepted += position < accepted

    def snapshot(self: Counters) -> Counters:
        return deepcopy(self)

    def since(self: Counters, snapshot: Counters) -> Counters:
        """What has been counted since that snapshot, such as one job's part of an engine that several use."""
        added = self.snapshot()
        added.add(snapshot, -1)
        added.by_position = [counts for counts in added.by_position if counts.drafted]
        for name in [name for name, counts in added.by_drafter.items() if not counts.drafted]:
            del added.by_drafter[name]
        return added

    def add(self, other: "Statistics", times: int = 1) -> None:
        for name in (it.name for it in fields(Statistics) if it.type is int):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.by_position += [Acceptance() for _ in other.by_position[len(self.by_position) :]]
        by_drafter = [(self.by_drafter[name], counts) for name, counts in other.by_drafter.items()]
        for total, counts in [*zip(self.by_position, other.by_position, strict=False), *by_drafter]:
            total.drafted += times * counts.drafted
            total.accepted += times * counts.accepted

    def summary(self) -> dict[str, Any]:
        """The engine's part of `summary.json`."""
        counters = ("prompt_tokens", "cached_prompt_tokens", "generated_tokens", "steps", "preemptions")
        return {
            **{
                name: getattr(self, name)
                for name in (*counters, "computed_tokens", "encoded_image_tokens", "drafted_tokens", "accepted_tokens")
            },
            # How many tokens a sequence gains from a step of the target: 1 without speculation.
            "tokens_per_target_step": self.generated_tokens / self.generating_steps if self.generating_steps else 0.0,
            "acceptance_by_drafter": {name: _as_json(counts) for name, counts in self.by_drafter.items()},
            "acceptance_by_position": [_as_json(counts) for counts in self.by_position],
        }


def _as_json(acceptance: Acceptance) -> dict[str, float]:
    return {"drafted": acceptance.drafted, "accepted": acceptance.accepted, "rate": acceptance.rate}
