"""Erasing every file that contains one patient."""

import gzip
import json

import polars as pl
import pytest

from governance import Workspace
from governance.daemon import inbox
from governance.errors import NotAllowedError, RefusedError
from governance.ingest.id_search import search_content
from tests.crashes import run_until_killed
from tests.daemon.helpers import register_device, write_settings, write_submission
from tests.helpers import run_command, run_json_command, simulate_cohort, write_policy

PATIENT = "MRN-4471902"
REASON = "Request 2026/114."


def create_cases(name, *, has_patient=True):
    """Simulated cases with a patient column. With `has_patient`, case `{name}-7` is PATIENT's."""
    patients = [PATIENT if has_patient and row == 7 else f"P{row}{name}" for row in range(600)]
    return simulate_cohort(name).with_columns(mrn=pl.Series(patients))


def write_csv(directory, name, frame):
    frame.write_csv(path := directory / f"{name}.csv")
    return path


def list_files_with(directory, text):
    return [path for path in directory.rglob("*") if path.is_file() and text.encode() in path.read_bytes()]


def test_one_patient_is_erased_everywhere_and_other_files_stay(tmp_path, database_url, monkeypatch):
    monkeypatch.setattr(inbox, "QUIET_SECONDS", 0)
    monkeypatch.setattr(inbox, "INVALID_QUIET_SECONDS", 0)
    with Workspace.create(tmp_path / "home", database_url=database_url) as workspace:
        golden, batch = create_cases("golden"), create_cases("january")
        workspace.register(write_policy(tmp_path, columns='patient = "mrn"'), golden=golden)
        scores = write_csv(tmp_path, "scores", golden.select("id", "score"))
        workspace.evaluate("icu", candidate=scores, version="v0")
        workspace.compare("icu", {"v1": simulate_cohort("golden", seed=1).select("id", "score")})
        workspace.evaluate("icu", candidate=scores, version="v2", training=pl.DataFrame({"mrn": [PATIENT]}))
        workspace.evaluate("icu", batch=batch.drop("label"))
        workspace.labels("icu", write_csv(tmp_path, "labels", batch.select("id", "label").head(300)))
        other_entries = [
            workspace.labels("icu", batch.select("id", "label").tail(300))[0].evidence["labels"],
            workspace.evaluate("icu", batch=simulate_cohort("other").with_columns(mrn="id")).evidence[
                "batch"
            ],
        ]
        write_submission(workspace, "repeated", batch=pl.concat([batch[7], batch[7]]))
        write_submission(workspace, "late", labels=batch[7].select("id", label=pl.lit("perhaps")))
        write_submission(workspace, "unrelated", labels=pl.DataFrame({"id": ["x"], "label": [1]}))
        extra = write_submission(workspace, "extra", candidate=golden.select("id", "score"), version="v0")
        (extra / "notes.txt").write_text(f"Ask about {PATIENT}.", encoding="utf-16")
        inbox.drain(workspace)
        write_submission(workspace, "waiting", batch=batch[7])

        preview = workspace.erase_patient(PATIENT, REASON, dry_run=True)
        assert preview.seq is None and not workspace.log.count(kind="erasure_request")
        result = workspace.erase_patient(PATIENT, REASON)
        assert result.erased == preview.erased
        assert workspace.store.list_hashes() == {file.sha256 for file in other_entries}
        assert {file.path for file in result.erased if not file.sha256} == {
            "accepted/extra/notes.txt",
            "inbox/waiting/batch.csv",
            "refused/late/labels.csv",
            "refused/late.reason.txt",
            "refused/repeated/batch.csv",
            "refused/repeated.reason.txt",
        }
        assert [copy.location[:7] for copy in result.remaining] == ["Backups"]
        for text in (PATIENT, "golden-7", "january-7"):
            assert not list_files_with(workspace.home, text)
        assert PATIENT not in json.dumps(workspace.log.find())
        assert workspace.log.get(result.seq)["other_file_count"] == 6
        assert workspace.audit.verify().erased_files == 6
        assert workspace.replay("icu").differences == []


def test_the_command_lists_remaining_copies_and_does_not_log_the_id(icu, tmp_path):
    icu.evaluate("icu", batch=write_csv(tmp_path, "jan", simulate_cohort("january")))
    (drop := tmp_path / "drop").mkdir()
    write_csv(drop, "next", simulate_cohort("january").head(20))
    (retained_directory := drop / ".retained/signature").mkdir(parents=True)
    write_csv(retained_directory, "jan", simulate_cohort("january"))
    write_settings(icu, f'[devices.icu.folder]\npath = "{drop}"')
    (icu.home / "refused").mkdir()
    (icu.home / "refused/cut.csv.gz").write_bytes(gzip.compress(b"id\njanuary-17")[:-9])
    typed_seq = icu.log.append("refusal", {"file": "january-17.csv"}, actor=icu.actor)["seq"]

    refused = run_command(icu.home, "audit", "erase-patient", "january-17", "--reason", "JANUARY-17 asked.")
    assert refused.returncode == 2 and icu.log.size == typed_seq + 1
    code, result = run_json_command(
        icu.home, "audit", "erase-patient", "--reason", REASON, input="january-17\n"
    )
    assert code == 0 and [file["roles"] for file in result["erased"]] == [["batch"], []]
    assert not retained_directory.exists()
    assert {copy["location"] for copy in result["remaining"][:-1]} == {
        str(drop / "next.csv"),
        "refused/cut.csv.gz",
        f"Audit entry {typed_seq}",
    }
    assert "january-17" not in json.dumps(icu.log.find(after=typed_seq))


def test_a_short_id_erases_by_the_id_column_of_one_device(empty, tmp_path):
    hashes = {}
    for device in ("icu", "ward"):
        register_device(empty, tmp_path, device)
        for first_id in (0, 1000):
            cases = simulate_cohort(device, seed=first_id).with_columns(
                id=pl.int_range(600) + first_id, bed=17
            )
            hashes[device, first_id] = empty.evaluate(device, batch=cases).evidence["batch"].sha256
    with pytest.raises(RefusedError, match="icu, ward; pass --device"):
        empty.erase_patient("17", REASON)
    result = empty.erase_patient("17", REASON, device="ward")
    assert [file.sha256 for file in result.erased] == [hashes["ward", 0]]


def test_another_patients_labels_stay_when_batches_reuse_case_ids(empty, tmp_path):
    policy = write_policy(tmp_path, columns='patient = "mrn"')
    empty.register(policy, golden=create_cases("golden", has_patient=False), in_use="v0")
    entries = []
    for name in ("jan", "feb"):
        cases = create_cases(name, has_patient=name == "jan").with_columns(id=pl.int_range(600))
        iteration = empty.evaluate("icu", batch=cases.drop("label")).iteration
        entries += empty.labels("icu", cases.select("id", "label", month=pl.lit(name)), iteration)
    result = empty.erase_patient(PATIENT, REASON)
    assert {file.sha256 for file in result.erased} == {file.sha256 for file in entries[0].evidence.values()}


def test_a_killed_patient_erasure_is_completed_by_running_it_again(icu):
    arguments = "audit", "erase-patient", "golden-7", "--reason", REASON
    run_until_killed(icu.home, "governance.evidence.store:EvidenceStore.erase", *arguments, call_number=2)
    assert len(icu.store.list_hashes()) == 1
    assert "Evaluation is blocked" in run_command(icu.home, *arguments).stdout
    assert not [path for path in (icu.home / "evidence").rglob("*") if path.is_file()]
    assert icu.log.count(kind="erasure") == 2


def test_erasing_a_patient_and_recording_a_loss_need_an_admin(reviewed):
    with pytest.raises(NotAllowedError, match="admin"):
        reviewed.erase_patient("golden-7", REASON, dry_run=True)
    with pytest.raises(NotAllowedError, match="admin"):
        reviewed.record_loss(REASON)


@pytest.mark.parametrize(
    "write",
    [
        pl.DataFrame.write_csv,
        pl.DataFrame.write_excel,
        pl.DataFrame.write_ndjson,
        pl.DataFrame.write_parquet,
        lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode("utf-16"))),
    ],
)
def test_content_search_finds_whole_ids_in_each_format(tmp_path, write):
    write(
        pl.DataFrame({"note": ["Åsa-12345", "seen with AB-99999."], "mrn": [5550001, 2]}),
        path := tmp_path / "f.xlsx",
    )
    assert all(search_content(path, [text]) for text in ("Åsa-12345", "AB-99999", "5550001"))
    assert search_content(path, ["Åsa-1234", "99999", "555000"]) is False


def test_a_patient_is_erased_after_a_report_was_issued(icu, tmp_path):
    entry = icu.evaluate("icu", batch=simulate_cohort("january"))
    report = icu.report.decision("icu", entry.iteration, tmp_path / "decision.html")

    result = icu.erase_patient("january-17", REASON)

    assert [file.roles for file in result.erased] == [["batch"]]
    assert icu.report.check(tmp_path / "decision.html").report.seq == report.seq
