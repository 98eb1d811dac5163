"""Archives and compressed files as uploads. The server opens no path or URI that a caller names."""

import gzip
import tarfile

from tests.helpers import simulate_cohort
from tests.web.conftest import start_console

ITERATIONS_PATH = "/api/devices/icu/iterations"


def test_uploads_are_content_and_never_a_location(icu, tmp_path, s3_store, s3_uri):
    cases, period = simulate_cohort("a"), {"period": "2026-01-01/2026-01-31"}
    cases.drop("label").write_parquet(tmp_path / "export", partition_by="site", mkdir=True)
    with tarfile.open(tmp_path / "export.tar", "w") as archive:
        archive.add(tmp_path / "export", "export")
    s3_store.put("a.csv", cases.write_csv().encode())
    icu.accounts.add("submitter", "a long test password", roles=["submitter"], full_name="Pipeline")
    with start_console(icu) as console:
        client = console.use_token("submitter")
        for location in (f"{s3_uri}/a.csv", str(tmp_path / "export")):
            for upload in ((None, location), (location, b"")):
                assert client.post(ITERATIONS_PATH, files={"batch": upload}, data=period).status_code == 422
        response = client.post(
            ITERATIONS_PATH, files={"batch": (tmp_path / "export.tar").read_bytes()}, data=period
        )
        assert response.json()["batch"]["reading"]["parts"] == 2
        labels = gzip.compress(cases.select("id", "label").write_csv().encode())
        (entry,) = client.post("/api/devices/icu/labels", files={"labels": labels}).json()
        assert entry["labels"]["matched"] == 600
