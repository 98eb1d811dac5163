"""Detection of the starter policies' safeguards that a policy lacks."""

from collections.abc import Collection, Iterator

from governance.base_models import StoredModel
lazy from governance.policy.schema import Policy, Rule

_BASELINE_TITLES = {"reference": "the reference", "released": "the released version"}


class Guard(StoredModel):
    """A safeguard that the starter policies have."""

    id: str
    description: str


def find_missing_guards(policy: Policy) -> list[Guard]:
    """Return the guards for which `policy` has no rule. Whether a limit is strict enough is not checked."""
    checks = (*_check_candidate_guards(policy), *_check_field_guards(policy))
    return [
        Guard(id=guard_id.lower(), description=description)
        for guard_id, description, is_present in checks
        if not is_present
    ]


def _check_candidate_guards(policy: Policy) -> Iterator[tuple[str, str, object]]:
    # A conditional approval releases the candidate, so it does not count as a guard.
    rules = [rule for rule in policy.rules if rule.then in ("REJECT", "CLINICAL REVIEW")]
    metric_groups = policy.task_spec.get_guard_metrics(policy.settings)
    for name in _get_limited_groups(policy):
        limit_rules = _select_rules(policy, rules, ["candidate"], metric_groups[name])
        is_present = any(rule.then == "REJECT" for rule in limit_rules)
        yield f"candidate-{name}", f"A REJECT limit on a candidate's {name}", is_present
    main_name, main_metrics = next(iter(metric_groups.items()))
    limit_rules = _select_rules(policy, rules, ["candidate"], main_metrics)
    is_present = any(rule.evidence == "cautious" for rule in limit_rules)
    yield "candidate-interval", f"A limit that the whole interval of its {main_name} must meet", is_present
    for name in policy.task_spec.two_sided_guard_metrics:
        directions = {rule.comparison.op[0] for rule in _select_rules(policy, rules, ["candidate"], [name])}
        yield f"candidate-{name}", f"Limits on a candidate's {name} in both directions", len(directions) == 2
    for name, metrics in metric_groups.items():
        for baseline, title in _BASELINE_TITLES.items():
            matches = _select_rules(policy, rules, [f"candidate_vs_{baseline}"], metrics)
            yield f"{name}-vs-{baseline}", f"A candidate's {name} against {title}", matches
    is_present = any(rule.name.scope.startswith("candidate") and _is_by_subgroup(rule) for rule in rules)
    yield "candidate-subgroups", "A candidate's results in each subgroup", is_present
    if not policy.task_spec.has_measures or any(measure.range for measure in policy.measures.values()):
        is_present = any(
            rule.name.scope == "candidate" and _fires_on_good_side(policy, rule) for rule in rules
        )
        yield "label-leakage", "A review of almost perfect results", is_present
    matches = _select_rules(policy, rules, ["golden"], ["uses", "uses_per_case"])
    yield "golden-reuse", "A limit on reuse of the golden set", matches


def _check_field_guards(policy: Policy) -> Iterator[tuple[str, str, object]]:
    rules = [rule for rule in policy.rules if rule.then == "ALARM"]
    metric_groups = policy.task_spec.get_guard_metrics(policy.settings)
    for name in _get_limited_groups(policy):
        limit_rules = _select_rules(policy, rules, ["field"], metric_groups[name])
        yield f"field-{name}", f"An alarm on a limit for {name} in the field", limit_rules
        decay_rules = _select_rules(policy, rules, ["decay", "field_vs_released"], metric_groups[name])
        yield f"field-{name}-decay", f"An alarm when {name} is worse than on the golden set", decay_rules
    labelled_rules = [
        rule
        for rule in rules
        if rule.uses_field_figure and policy.get_metric(rule.comparison.figure).needs_labels
    ]
    yield (
        "field-subgroups",
        "An alarm on each subgroup in the field",
        any(map(_is_by_subgroup, labelled_rules)),
    )
    is_pooled = all(
        rule.is_pooled for rule in labelled_rules if not policy.get_metric(rule.comparison.figure).count
    )
    description = 'A false-alarm budget: evidence = "sequential" on every ALARM rule that needs labels'
    yield "alarm-budget", description, labelled_rules and is_pooled
    feed_guards = [
        ("input-units", "drift.input_scale", "an input changes its unit"),
        ("input-missing", "drift.input_loss", "an input goes missing"),
        ("volume", "drift.volume_drop", "the number of cases collapses"),
    ]
    if not policy.task_spec.has_measures:
        feed_guards.append(("model-output", "drift.output_shift", "the scores shift, before labels arrive"))
        feed_guards.append(("unscored-cases", "field.unscored_rate", "many cases have no score"))
    figures = {rule.comparison.figure for rule in rules}
    for guard_id, figure, event in feed_guards:
        yield guard_id, f"An alarm when {event} ({figure})", figure in figures


def _get_limited_groups(policy: Policy) -> list[str]:
    """Return the names of the metric groups that need an absolute limit under `policy`."""
    task_spec = policy.task_spec
    return list(task_spec.get_guard_metrics(policy.settings))[: task_spec.limited_guard_count]


def _select_rules(
    policy: Policy, rules: list[Rule], scopes: Collection[str], metrics: Collection[str]
) -> list[Rule]:
    """Return the `rules` that fire on a poor value of one of `metrics` over all subgroups."""
    return [
        rule
        for rule in rules
        if rule.name.scope in scopes and rule.name.metric in metrics
        if not _is_by_subgroup(rule) and not _fires_on_good_side(policy, rule)
    ]


def _is_by_subgroup(rule: Rule) -> bool:
    return not rule.name.is_overall and rule.name.column != "class"


def _fires_on_good_side(policy: Policy, rule: Rule) -> bool:
    if rule.name.scope == "decay" or rule.name.across == "gap":
        return False
    direction = "higher" if rule.comparison.op.startswith(">") else "lower"
    return policy.get_metric(rule.comparison.figure).better == direction
