"""The mutable tables in the log's database. Changes to accounts and tokens are also logged as entries."""

from sqlmodel import Field, SQLModel


class Account(SQLModel, table=True):
    """A user account."""

    __tablename__ = "accounts"

    name: str = Field(primary_key=True)
    full_name: str
    roles: str  # separated by spaces
    password_hash: str
    disabled: bool = False


class Token(SQLModel, table=True):
    """An API token or a console session. Only the secret's hash is stored."""

    __tablename__ = "tokens"

    id: str = Field(primary_key=True)
    secret_sha256: str
    account: str = Field(index=True)
    role: str | None  # None for a session, which has all of the account's roles
    label: str = ""
    expires: float  # Unix time


class Throttle(SQLModel, table=True):
    """The count of consecutive failed logins, keyed by the hash of the submitted account name."""

    __tablename__ = "throttles"

    name_sha256: str = Field(primary_key=True)
    failures: int = 0
    until: float = 0  # Unix time


class Delivery(SQLModel, table=True):
    """The seq up to which notifications have been delivered to one receiver."""

    __tablename__ = "deliveries"

    receiver: str = Field(primary_key=True)
    seq: int
