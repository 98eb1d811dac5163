"""The data on which rules are evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from governance.metrics.results import Figures
from governance.metrics.summary import CaseCounts
from governance.policy.state import MissingEvidence, PooledEvidence


@dataclass(frozen=True)
class RuleInputs:
    """The figures of a candidate and a batch, with what is known about their completeness."""

    figures: Figures
    # The scopes that exist. A figure that is absent from one of these is missing evidence.
    scopes: frozenset[str]
    # By scope, the proportion of the batch that is scored and labelled, if known.
    coverage: Mapping[str, float] = field(default_factory=dict)
    # The proportion of the batch that is scored.
    scored: float = 1.0
    # By subgroup; the empty key is for all cases.
    case_counts: Mapping[str, CaseCounts] = field(default_factory=dict)
    missing: MissingEvidence = field(default_factory=MissingEvidence)
    # By rule id.
    pooled: Mapping[str, PooledEvidence] = field(default_factory=dict)
