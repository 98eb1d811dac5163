"""Starter policies, and drafting a policy from a starter and a sample file."""

import json
import math
from copy import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy import tomlkit
lazy from tomlkit.items import AoT, Comment, Table

from governance.errors import RefusedError
from governance.evidence.store import EvidenceStore, File, Source
from governance.filesystem import get_packaged_directory
from governance.metrics.settings import DeclaredMetric, Task
from governance.metrics.tasks.base import LabelType
from governance.metrics.tasks.registry import DEFAULT_TASK, get_task_spec, validate_task_name
from governance.policy.formatting import format_with_interval
from governance.policy.schema import Policy, Rule
from governance.toml_files import parse_toml
lazy from governance.ingest.schema_inference import InferredSchema, infer_columns
lazy from governance.services.limit_proposals import (
    SampleResults,
    measure_sample,
    needs_proposal,
    propose_limit,
)

CONFIRMATION_MARKER = "CONFIRM"
# The measure that the per_case starter is written for.
_STARTER_MEASURE = "dice"
_INPUT_FIGURES = ("drift.score", "drift.input_")


def read_starter(task: Task) -> str:
    """Return the text of the starter policy for `task`."""
    if (starter_path := get_task_spec(task).starter_path) is None:
        raise RefusedError(f"task {task!r} has no starter policy; write the policy file manually")
    return (get_packaged_directory("config") / starter_path).read_text(encoding="utf-8")


def draft_policy(sample: Source | None, task_name: str | None = None, threshold: float | None = None) -> str:
    """Return the starter policy for `task_name` with `threshold`, adapted to `sample` if that is given."""
    task = None if task_name is None else validate_task_name(task_name)
    if threshold is not None and not math.isfinite(threshold):
        raise RefusedError(f"threshold must be a finite number, not {threshold}")
    if sample is None:
        document = tomlkit.parse(read_starter(task or DEFAULT_TASK))
        _set_threshold(document, threshold)
        return document.as_string()
    with TemporaryDirectory() as directory, EvidenceStore(Path(directory)).stage(sample, "sample") as file:
        draft = infer_columns(file, task)
        document = _adapt_starter(draft, threshold)
        # Every ? is a limit, and 0 is within the range of every figure that the starters use.
        policy = parse_toml(document.as_string().replace(' ?"\n', ' 0"\n'), Policy, "the drafted policy")
        results, explanation = _measure_draft(file, draft, policy, threshold)
    for table, rule in zip(document["rules"], policy.rules, strict=True):
        if needs_proposal(rule, policy):
            _set_limit(table, rule, policy, results)
    header = [
        "A drafted policy. Check the columns, and replace each ? with your own value.",
        *explanation,
        "`governance policy check` lists what is still missing.",
    ]
    return "".join(f"# {line}\n" for line in header) + "\n" + tomlkit.dumps(document)


def find_unconfirmed_rules(text: str) -> list[str]:
    """Return the ids of the rules in the valid policy `text` that still have `CONFIRMATION_MARKER`."""
    if CONFIRMATION_MARKER not in text:
        return []
    rules = tomlkit.parse(text)["rules"]
    return [str(rule["id"]) for rule in rules if CONFIRMATION_MARKER in rule["when"].trivia.comment]


def _set_threshold(document: Any, threshold: float | None) -> None:
    if threshold is None:
        return
    if "threshold" not in document["device"]:
        raise RefusedError(f"threshold applies to a binary task, not to {document['device']['task']}")
    document["device"]["threshold"] = threshold


def _adapt_starter(draft: InferredSchema, threshold: float | None) -> Any:
    starter: Any = tomlkit.parse(read_starter(draft.task))
    _set_threshold(starter, threshold)
    if threshold is None:
        starter["device"] = _comment_out_threshold(starter["device"])
    columns = _build_columns(draft)
    if get_task_spec(draft.task).label_type is LabelType.CLASS_INDEX and not draft.columns.classes:
        columns["classes"] = starter["columns"]["classes"].comment("not found in the file")
    starter["columns"] = columns
    rules = starter["rules"]
    for index in reversed(range(len(rules))):
        if not draft.columns.features and rules[index]["when"].startswith(_INPUT_FIGURES):
            del rules[index]
    if draft.measures:
        starter["measures"].clear()
        for name, declaration in draft.measures.items():
            starter["measures"][name] = declaration.model_dump(exclude_unset=True)
        starter["rules"] = _expand_measure_rules(rules, draft.measures)
    document = tomlkit.document()
    for key, table in starter.items():
        document[key] = table
    return document


def _comment_out_threshold(device: Table) -> Table:
    """Comment out the threshold in `device`: a sample does not contain it, and a guess would be unsafe."""
    table = tomlkit.table()
    for key, item in device.value.body:
        if key and key.key == "threshold":
            table.add(tomlkit.comment("threshold = ?"))
        else:
            table.append(key, item)
    return table


def _build_columns(draft: InferredSchema) -> Table:
    settings = draft.columns.model_dump(exclude_unset=True)
    table = tomlkit.table()
    for role in ("id", "label", "score") if get_task_spec(draft.task).has_labels else ("id",):
        comments = [] if role in settings else ["not found in the file"]
        if alternatives := draft.alternatives.get(role):
            comments.append(f"alternatives: {', '.join(map(_quote_text, alternatives))}")
        table[role] = settings.pop(role, role)
        if comments:
            table[role].comment("; ".join(comments))
    for key, value in settings.items():
        if isinstance(value, dict):
            table[key] = tomlkit.inline_table()
            table[key].update(value)
        else:
            table[key] = value
        if isinstance(value, list):
            table[key].multiline(len(str(value)) > 90)
    if draft.label_choices:
        table.add(tomlkit.comment(f"positive = ?  # {' or '.join(map(_quote_text, draft.label_choices))}"))
    for name, reason in draft.excluded_columns.items():
        table.add(tomlkit.comment(f"Not monitored: {_quote_text(name)} ({reason})"))
    return table


def _expand_measure_rules(rules: AoT, measures: dict[str, DeclaredMetric]) -> AoT:
    """Return `rules` with a copy for each of `measures` of every rule on the starter's measure."""
    expanded = tomlkit.aot()
    for rule in rules:
        if f".{_STARTER_MEASURE}" not in rule["when"]:
            expanded.append(rule)
            continue
        for name, declaration in measures.items():
            figure, operator, limit = rule["when"].replace(_STARTER_MEASURE, name).split()
            if declaration.range is None and not figure.startswith("decay."):
                if operator == ">":
                    continue  # A leakage rule needs the upper bound of a range.
                operator = "<" if declaration.better == "higher" else ">"
                limit = "?"
            expanded.append(
                rule.unwrap() | {"id": f"{name}-{rule['id']}", "when": f"{figure} {operator} {limit}"}
            )
        # tomlkit attaches the heading of the next section to the rule before it.
        if comments := [item for _, item in rule.value.body if isinstance(item, Comment)]:
            expanded[-1].add(tomlkit.nl())
            for comment in comments:
                expanded[-1].add(comment)
    return expanded


def _measure_draft(
    file: File, draft: InferredSchema, policy: Policy, threshold: float | None
) -> tuple[SampleResults | None, list[str]]:
    """Return the results in `file`, or None if unusable, and comment lines on how limits were proposed."""
    if not draft.measures and not {"label", "score"} <= draft.columns.model_fields_set:
        return None, ["No limits are proposed, because the scores or the labels were not found."]
    try:
        results_by_positive_label = {}
        for positive_label in (
            draft.label_choices if len(draft.label_choices) == 2 else [policy.columns.positive]
        ):
            columns = replace(policy.columns, positive=positive_label)
            results_by_positive_label[str(positive_label)] = measure_sample(
                file, replace(policy, columns=columns), threshold
            )
    except RefusedError as error:
        return None, [f"No limits are proposed, because the file was refused: {_quote_text(error.cause)}."]
    lines = [
        f"Limits marked {CONFIRMATION_MARKER} lie a margin beyond the file's own results. Those do not say",
        "what is safe: check each limit against your hazard analysis, then delete its marker.",
    ]
    if not get_task_spec(draft.task).has_binary_labels:
        return results_by_positive_label.popitem()[1], lines
    label, results = max(
        results_by_positive_label.items(), key=lambda item: item[1].figures["roc_auc"].value or 0
    )
    if (results.figures["roc_auc"].low or 0) <= 0.5:
        return None, [
            "No limits are proposed, because positive cases do not clearly score above negative ones."
        ]
    if draft.label_choices:
        lines.append(f"They assume that {_quote_text(label)} is the positive label.")
    if threshold is None:
        lines.append(
            f"They assume a threshold of {results.threshold:g}. For another, draft again with --threshold."
        )
    return results, lines


def _set_limit(table: Table, rule: Rule, policy: Policy, results: SampleResults | None) -> None:
    figure_name, operator, _ = rule.comparison
    metric = policy.metrics[rule.name.metric]
    limit = propose_limit(rule, metric, results.figures) if results else None
    table["when"] = f"{figure_name} {operator} {'?' if limit is None else format(limit, 'f')}"
    if results and limit is not None:
        table["when"].comment(
            f"{CONFIRMATION_MARKER}: the file gives {format_with_interval(results.figures[metric.name])}"
        )


def _quote_text(text: str) -> str:
    """Escape line breaks and control characters, which would end or invalidate a comment."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
