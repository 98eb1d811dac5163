"""Names that users' programs and templates rely on, and that a rename must not change."""

import inspect
import shutil
from annotationlib import Format
from operator import attrgetter
from pathlib import Path

import pytest

from governance.web.app import create_app
from tests.helpers import simulate_cohort

# The parameters of 0.1.0, in order. Later ones may follow.
PARAMETERS_BY_METHOD = {
    "register": "policy golden in_use reason scores",
    "evaluate": "device candidate version threshold training batch period "
    "scored_by figures correction retest",
    "labels": "device file iteration",
    "gate": "device version",
    "deployed": "device version at",
    "status": "device",
    "fleet": "",
    "standing": "device at",
    "figure_history": "device figure limit",
    "compare": "device candidates thresholds",
    "simulate": "policy batch_size drop metric years golden",
    "backtest": "policy",
    "replay": "device",
    "erase": "sha256 reason",
    "login": "name password purpose",
    "with_token": "secret session",
    "review": "device version",
    "open_capa": "device",
    "accept": "device version by",
    "decline": "device version by",
    "close_conditions": "device version by",
    "roll_back": "device version by",
    "acknowledge": "device by",
    "suspend": "device by",
    "resume": "device by",
    "update_capa": "device by cause action owner due reportability effectiveness",
    "close_capa": "device by",
    "approve_policy": "device by",
    "accounts.add": "name password roles full_name",
    "accounts.change": "name roles disabled",
    "accounts.set_password": "name password",
    "accounts.all": "",
    "accounts.create_token": "name role label days",
    "accounts.revoke_token": "token_id",
    "accounts.tokens": "",
    "audit.list": "device kind decision alarm rule version actor iteration since "
    "until after before limit newest_first pick",
    "audit.show": "seq",
    "audit.verify": "checkpoint evidence indexes public_key",
    "audit.checkpoint": "",
    "audit.export": "out format device",
    "audit.rotate_key": "reason",
    "audit.recover": "reason new_key",
    "audit.backup": "folder",
    "report.decision": "device iteration out templates key",
    "report.psur": "device period out templates key",
    "report.pccp": "device out templates key",
    "report.comparison": "device out seq templates key",
    "report.check": "file",
    "report.approve": "device report by",
    "report.record_dossier": "path reason",
}
OPERATION_IDS = [
    "ask_the_gate",
    "device_status",
    "figure_history",
    "list_devices",
    "list_entries",
    "record_deployment",
    "send_labels",
    "show_entry",
    "show_iteration",
    "submit_iteration",
]


@pytest.mark.parametrize("method", PARAMETERS_BY_METHOD)
def test_workspace_methods_keep_their_parameters(empty, method):
    expected = PARAMETERS_BY_METHOD[method].split()
    signature = inspect.signature(attrgetter(method)(empty), annotation_format=Format.STRING)
    assert list(signature.parameters)[: len(expected)] == expected


def test_http_operations_keep_their_ids(empty):
    paths = create_app(empty).openapi()["paths"].values()
    assert {operation["operationId"] for path in paths for operation in path.values()} >= set(OPERATION_IDS)


@pytest.mark.parametrize(
    "pattern", ["*", "base.html", "parts.html", "decision.html", "psur.html", "pccp.html"]
)
def test_templates_copied_from_the_first_release_still_render(icu, tmp_path, pattern):
    shutil.unpack_archive(
        Path(__file__).parent / "fixtures/report-templates-0.1.0.tar.xz", tmp_path, filter="data"
    )
    overrides = tmp_path / "overrides"
    overrides.mkdir()
    for template in (tmp_path / "reports").glob(pattern):
        shutil.copy(template, overrides)
    icu.evaluate("icu", batch=simulate_cohort("january"), period="2026-01-01/2026-01-31")
    output = tmp_path / "report.html"
    for write_report in (
        lambda: icu.report.decision("icu", 1, output, templates=overrides),
        lambda: icu.report.psur("icu", "2026-01-01/2026-12-31", output, templates=overrides),
        lambda: icu.report.pccp("icu", output, templates=overrides),
    ):
        write_report()
        assert "Simulated ICU model" in output.read_text()
