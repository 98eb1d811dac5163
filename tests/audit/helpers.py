"""Helpers that build small logs, and that tamper with them using full database privileges."""

from contextlib import contextmanager
from hashlib import sha256

import psycopg
from sqlalchemy import make_url, select

from governance.audit.merkle import MerkleTree
from governance.audit.queries import parse_body
from governance.audit.schema import build_rows, entries, fired_rules, serialize_entry
from governance.audit.signatures import sign_body
from governance.audit.triggers import install_triggers
from governance.evidence.store import EvidenceStore

ACTOR = {"name": "ml-engineer", "authenticated": True}


def append_entries(log, count=1, **payload):
    """Append `count` iteration entries with `payload` to `log`, and return the last."""
    for _ in range(count):
        with log.transaction() as tx:
            seq = tx.next_seq
            defaults = {"decision": "REJECT", "fired": ["floor"], "iteration": seq, "state": {"seq": seq}}
            entry = tx.append(
                "iteration", defaults | payload, actor=ACTOR, device="ab"[seq % 2], key=f"key-{seq}"
            )
    return entry


def append_evidence(log, content):
    digest = sha256(content).hexdigest()
    path = EvidenceStore(log.home).get_path(digest)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    append_entries(log, evidence={"batch": {"sha256": digest, "bytes": len(content)}})
    return path


@contextmanager
def connect_without_triggers(log):
    """Yield a connection to `log` with the triggers disabled, and reinstall them afterwards."""
    with log.engine.begin() as connection:
        if log.dialect == "sqlite":
            for (name,) in connection.exec_driver_sql(
                "SELECT name FROM sqlite_master WHERE type = 'trigger'"
            ).all():
                connection.exec_driver_sql(f"DROP TRIGGER {name}")
        else:
            for table in (entries, fired_rules):
                connection.exec_driver_sql(f"ALTER TABLE {table.name} DISABLE TRIGGER USER")
        yield connection
        install_triggers(connection)


def read_bodies(log):
    return [body for (body,) in log.fetch_rows(select(entries.c.body).order_by(entries.c.seq))]


def rewrite_log(log, new_bodies):
    """Replace all entries of `log` with `new_bodies`, with consistent hashes and columns. Return the root."""
    tree = MerkleTree()
    with connect_without_triggers(log) as connection:
        connection.execute(entries.delete())
        connection.execute(fired_rules.delete())
        for seq, body in enumerate(new_bodies):
            row, rules = build_rows(body, parse_body(seq, body), tree)
            connection.execute(entries.insert(), row)
            if rules:
                connection.execute(fired_rules.insert(), rules)
    return tree.root


def insert_unsigned_row(log, *, signer=None, **fields):
    """Append a well-formed row with `fields` by plain INSERT. `signer` is a key other than the log's."""
    size = log.size
    entry = {"format": 2, "seq": size, "time": log.stored.get(size - 1)["time"], "kind": "invented"}
    entry |= {"device": None, "actor": ACTOR, "software": "0.1.0", "key": None} | fields
    body, tree = serialize_entry(entry), log.load_tree(size)
    body = sign_body(body, tree.root, signer) if signer else body
    with log.engine.begin() as connection:
        connection.execute(entries.insert(), build_rows(body, entry, tree)[0])
    return size


def create_application_url(owner_url):
    """Give the application role a password, and return its URL."""
    url = make_url(owner_url)
    with psycopg.connect(owner_url) as connection:
        connection.execute(f"ALTER ROLE {url.database}_app PASSWORD 'chosen'")
    return url.set(username=f"{url.database}_app", password="chosen").render_as_string(False)
