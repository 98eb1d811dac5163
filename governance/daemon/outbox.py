"""The delivery state of one destination: a cursor in the log, and a retry queue of earlier entries.

Both are rows of the `deliveries` table. A queued entry's row is named `KEY#SEQ`.
"""

from dataclasses import dataclass

from sqlalchemy import delete, func, insert, select, update
from sqlmodel import col

from governance.audit.database import open_write_transaction
from governance.audit.log import Log
from governance.audit.mutable_tables import Delivery

_name_column = col(Delivery.receiver)
_seq_column = col(Delivery.seq)


@dataclass(frozen=True)
class Outbox:
    """The delivery state of the destination `key`, which belongs to the receiver `receiver_name`."""

    log: Log
    receiver_name: str
    key: str

    def create_cursor(self) -> None:
        """Create the cursor if it is missing: at its receiver's cursor, or else at the end of the log."""
        if self.log.fetch_rows(select(_seq_column).where(_name_column == self.key)):
            return
        last_seq = self.log.size - 1
        with open_write_transaction(self.log.engine) as connection:
            for name in (self.receiver_name, self.key):
                if (seq := connection.scalar(select(_seq_column).where(_name_column == name))) is None:
                    connection.execute(insert(Delivery).values(receiver=name, seq=last_seq))
                else:
                    last_seq = seq

    def get_cursor(self) -> int:
        """Return the seq of the last processed entry."""
        self.create_cursor()
        return int(self.log.fetch_rows(select(_seq_column).where(_name_column == self.key))[0][0])

    def advance_cursor(self, seq: int, *, enqueue: bool = False) -> None:
        """Move past entry `seq`. With `enqueue`, the same transaction adds it to the retry queue."""
        with open_write_transaction(self.log.engine) as connection:
            cursors = update(Delivery).values(seq=seq).where(_seq_column < seq)
            if connection.execute(cursors.where(_name_column == self.key)).rowcount and enqueue:
                connection.execute(insert(Delivery).values(receiver=f"{self.key}#{seq}", seq=seq))
            connection.execute(cursors.where(_name_column == self.receiver_name))

    def list_queued_seqs(self) -> list[int]:
        """Return the seqs in the retry queue, in ascending order."""
        # Not LIKE, which ignores case in SQLite.
        is_queued = func.substr(_name_column, 1, len(self.key) + 1) == f"{self.key}#"
        return [
            seq for (seq,) in self.log.fetch_rows(select(_seq_column).where(is_queued).order_by(_seq_column))
        ]

    def dequeue_entry(self, seq: int) -> None:
        """Remove entry `seq` from the retry queue."""
        with open_write_transaction(self.log.engine) as connection:
            connection.execute(delete(Delivery).where(_name_column == f"{self.key}#{seq}"))
