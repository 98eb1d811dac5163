import csv
import json
import os
import random
import shutil
import subprocess
from hashlib import sha256
from pathlib import Path

import pytest

from governance.audit.bundle import verify_bundle
from governance.audit.checkpoint import Checkpoint, PublicKey
from governance.audit.errors import CheckpointError, IntegrityError
from governance.audit.export import export_log
from governance.audit.key_management import rotate_key
from governance.audit.merkle import MerkleTree, Prover, compute_leaf_hash, verify_inclusion
from governance.audit.recovery import recover
from governance.audit.verify import verify_log
from governance.errors import GovernanceError, RefusedError
from tests.audit.helpers import ACTOR, append_entries, read_bodies
from tests.postgres import skip_unavailable

GOPATH = "/usr/share/gocode"


@pytest.fixture(scope="session")
def go_verifier(tmp_path_factory):
    if not shutil.which("go") or not Path(GOPATH, "src/golang.org/x/mod/sumdb").is_dir():
        skip_unavailable("Go and golang-golang-x-mod-dev are not installed")
    program = tmp_path_factory.mktemp("go") / "verifier"
    environment = os.environ | {"GOPATH": GOPATH, "GO111MODULE": "off"}
    environment.setdefault("HOME", str(program.parent))
    source = Path(__file__).parent / "sumdb/main.go"
    subprocess.run(["go", "build", "-o", program, source], env=environment, check=True)
    return lambda *files: subprocess.run([program, *files], capture_output=True, text=True)


@pytest.fixture(params=[None, "a"])
def bundle(request, sqlite_log, tmp_path):
    append_entries(sqlite_log, 2)
    rotate_key(sqlite_log, "yearly", ACTOR)
    append_entries(sqlite_log, 3)
    export_log(sqlite_log, tmp_path / "bundle", "bundle", request.param, ACTOR)
    return tmp_path / "bundle"


def test_go_agrees_on_checkpoints_roots_and_proofs_at_every_size(log, tmp_path, go_verifier):
    append_entries(log, 2, text="é\u2028😀\0<")
    trusted_checkpoint, path = shutil.copy(log.checkpoint_file, tmp_path / "trusted"), tmp_path / "bundle"
    for step in range(16):
        if step == 5:
            rotate_key(log, "yearly", ACTOR)
        if step == 9:
            log.key_file.unlink()
            recover(log, "lost", ACTOR, new_key=True)
        if step == 11:
            log.checkpoint_file.unlink()
            assert recover(log, "forked", ACTOR)["abandons_entries"]
        device, checkpoint_arguments = (None, [trusted_checkpoint]) if step % 3 == 0 else ("a", [])
        export_log(log, path, "bundle", device, ACTOR)
        python_result, go_result = (
            verify_bundle(path, *checkpoint_arguments),
            go_verifier(path, *checkpoint_arguments),
        )
        assert go_result.stdout.split() == [str(log.size), python_result.root], go_result.stderr
        assert python_result.root == log.load_tree(log.size).root.hex()


def test_both_verifiers_find_any_line_edited_dropped_repeated_or_moved(bundle, go_verifier):
    lines = bundle.read_bytes().splitlines(keepends=True)
    for index in range(1, len(lines)):
        before, line, after = lines[:index], lines[index], lines[index + 1 :]
        for altered in (
            [*before, line.replace(b"software", b"softwarf"), *after],
            [*before, *after],
            [*before, line, line, *after],
            [*before[:-1], line, before[-1], *after],
        ):
            bundle.write_bytes(b"".join(altered))
            with pytest.raises(IntegrityError):
                verify_bundle(bundle)
            assert go_verifier(bundle).returncode != 0


def test_a_devices_bundle_holds_no_other_device_and_verifies_against_the_first_key(sqlite_log, tmp_path):
    append_entries(sqlite_log, 4)
    export_log(sqlite_log, path := tmp_path / "bundle", "bundle", "a", ACTOR)
    assert [json.loads(line).get("seq") for line in path.read_bytes().splitlines()] == [None, 0, 2, 4, 5]
    assert verify_bundle(path, public_key=sqlite_log.get(0)["public_key"]).entries == 3
    with pytest.raises(CheckpointError, match="not the trusted key"):
        verify_bundle(path, public_key=str(PublicKey("other", bytes(32))))


def generate_mutations(data, count):
    rng = random.Random(3)
    fragments = [
        b"",
        b"\n",
        b"\0",
        b"\xff",
        b'"',
        b"null",
        b"[]",
        b"{}",
        b"-1",
        b"9" * 5000,
        b"[" * 5000,
        b"\\ud800",
    ]
    for _ in range(count):
        index = rng.randrange(len(data))
        fragment = rng.choice([*fragments, rng.randbytes(1), bytes([rng.randrange(32, 127)])])
        yield data[:index] + fragment + data[index + rng.choice([0, 1, 1, 7, len(data)]) :]


def test_a_damaged_bundle_is_an_error_or_gives_the_same_result(bundle):
    data, expected = bundle.read_bytes(), verify_bundle(bundle)
    records, retyped_bundles = [json.loads(line) for line in data.splitlines()], []
    for index, record in enumerate(records):
        for name in record:
            for value in (None, True, -1, 1.5, 10**30, "", "é", [], [1], ["é"], {}):
                changed_records = [*records[:index], record | {name: value}, *records[index + 1 :]]
                retyped_bundles.append("\n".join(map(json.dumps, changed_records)).encode())
    rejected_count = 0
    for damaged in (*generate_mutations(data, 1000), *retyped_bundles):
        bundle.write_bytes(damaged)
        try:
            actual = verify_bundle(bundle)
        except GovernanceError:
            rejected_count += 1
        else:
            assert (actual.root, actual.entries, actual.device) == (
                expected.root,
                expected.entries,
                expected.device,
            )
    assert rejected_count > 1000


def test_a_damaged_checkpoint_is_an_error_or_gives_the_same_result(sqlite_log, tmp_path):
    expected, key = (
        Checkpoint.read(sqlite_log.checkpoint_file),
        PublicKey.parse(sqlite_log.get(0)["public_key"]),
    )
    rejected_count = 0
    for damaged in generate_mutations(expected.note.encode(), 2000):
        (tmp_path / "trusted").write_bytes(damaged)
        try:
            actual = Checkpoint.read(tmp_path / "trusted")
            is_signed = actual.is_signed_by(key)
        except CheckpointError:
            is_signed = False
        assert not is_signed or (actual.origin, actual.size, actual.root) == (
            expected.origin,
            expected.size,
            expected.root,
        )
        rejected_count += not is_signed
    assert rejected_count > 1900


def compute_reference_root(leaves):
    """Return the root hash of `leaves` by the recursive definition in RFC 6962, section 2.1."""
    if len(leaves) == 1:
        return leaves[0]
    split = 1 << (len(leaves) - 1).bit_length() - 1
    return sha256(
        b"\x01" + compute_reference_root(leaves[:split]) + compute_reference_root(leaves[split:])
    ).digest()


def test_roots_follow_the_rfc_and_no_corrupted_proof_passes():
    tree, leaves = MerkleTree(), []
    for size in range(1, 35):
        leaves.append(compute_leaf_hash(bytes(size)))
        tree.add(leaves[-1])
        assert tree.root == compute_reference_root(leaves)
        prover = Prover(b"".join(leaves))
        for seq, leaf in enumerate(leaves):
            proof = prover.get_proof(seq)
            assert verify_inclusion(leaf, seq, proof, size, tree.root)
            assert not verify_inclusion(leaf, seq + 1, proof, size, tree.root)
            corrupted = [[*proof[:index], bytes(32), *proof[index + 1 :]] for index in range(len(proof) + 1)]
            assert not any(
                verify_inclusion(leaf, seq, corrupted_proof, size, tree.root) for corrupted_proof in corrupted
            )


def test_json_lines_are_the_exact_bodies_and_end_with_the_export(log, tmp_path):
    append_entries(log, 2, text="é\n")
    entry = export_log(log, tmp_path / "out", "jsonl", None, ACTOR)
    assert (tmp_path / "out").read_text().splitlines() == read_bodies(log)
    assert (entry["kind"], entry["entries"], verify_log(log).signed_size) == ("export", 4, 4)


def test_no_csv_cell_is_a_formula(sqlite_log, tmp_path):
    cells = {
        "=1+1": "'=1+1",
        " @x": "' @x",
        "-2": "'-2",
        "a;+b": "a;'+b",
        "a\n=b": "a\n'=b",
        "gbm-é": "gbm-é",
    }
    for version in cells:
        append_entries(sqlite_log, version=version)
    export_log(sqlite_log, tmp_path / "out", "csv", None, ACTOR)
    with (tmp_path / "out").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))[1:-1]
    assert [row["version"] for row in rows] == list(cells.values())
    assert (rows[0]["seq"], rows[0]["actor"], rows[0]["fired"]) == ("1", "ml-engineer", "floor")


def test_an_export_that_cannot_be_written_is_not_recorded(sqlite_log, tmp_path):
    for path in (sqlite_log.home / "audit.db", sqlite_log.key_file, tmp_path):
        with pytest.raises(RefusedError):
            export_log(sqlite_log, path, "csv", None, ACTOR)
    with pytest.raises(GovernanceError, match="cannot write"):
        export_log(sqlite_log, tmp_path / "typo/out", "csv", None, ACTOR)
    assert verify_log(sqlite_log).size == 1
