"""Objects and directories behind `s3://`, `gs://`, `az://` and `https://` URIs.

A URI can hold credentials, and the client's errors quote it, so no message includes either.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from typing import Any

from governance.errors import GovernanceError, RefusedError
from governance.evidence.directories import Part
from governance.extras import import_extra

BUCKET_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
HTTP_SCHEMES = ("http", "https")
# The client's default of 30 seconds covers the whole transfer, which is too short for a large object.
CLIENT_OPTIONS = {"timeout": "1h", "read_timeout": "60s"}
RETRY_OPTIONS = {"max_retries": 3}


class Location:
    """An object or a key prefix. Credentials and the endpoint come from the environment."""

    def __init__(self, uri: str, name: str) -> None:
        self.name = name
        scheme, _, remainder = uri.partition("://")
        scheme = scheme.lower()
        if scheme not in (*BUCKET_SCHEMES, *HTTP_SCHEMES):
            supported = ", ".join((*BUCKET_SCHEMES, *HTTP_SCHEMES))
            raise RefusedError(f"the URI scheme must be one of {supported}", file=name)
        if re.match(r"[^/]*:.*@", remainder) and not re.match(r"[^/@]*:\d+/", remainder):
            raise RefusedError("the URI contains a password; pass credentials in the environment", file=name)
        self._obstore = import_extra("obstore", "remote", f"{name}: reading from a URI")
        self.is_bucket = scheme in BUCKET_SCHEMES
        authority, _, key = remainder.partition("/")
        # In a bucket, ? # and % are ordinary characters of a key. A presigned URL keeps its query.
        self.key = key.strip("/") if self.is_bucket else ""
        if self.is_bucket and re.search(r"\?[^/=]+=", key):
            raise RefusedError(
                "the URI has a query string; pass settings and credentials in the environment", file=name
            )
        # A bucket is reached over plain HTTP only if the environment names such an endpoint.
        client_options = CLIENT_OPTIONS | {"allow_http": scheme != "https"}
        stores = self._obstore.store
        with self.translate_errors():
            self.store = (stores.from_url if self.is_bucket else stores.HTTPStore.from_url)(
                f"{scheme}://{authority}" if self.is_bucket else uri,
                client_options=client_options,
                retry_config=RETRY_OPTIONS,
            )

    def join(self, name: str) -> Location:
        """Return the location of the child `name`, which shares this one's connections."""
        child = copy(self)
        child.key = self.get_key(name)
        child.name = name
        return child

    def is_directory(self) -> bool:
        """Return whether this location is a key prefix that contains objects."""
        if not self.is_bucket:
            return False
        # Listing needs a permission that reading one object does not, so the object is tried first.
        with suppress(FileNotFoundError):
            if self.key and self.store.head(self.key)["size"]:
                return False
        return next(self.list_objects(), None) is not None

    def list_objects(self) -> Iterator[Any]:
        """Yield the metadata of each object under the prefix, with a `path` that is relative to it."""
        for page in self.store.list(self.key or None):
            for metadata in page:
                if path := metadata["path"].removeprefix(self.key).lstrip("/"):
                    yield metadata | {"path": path}

    def list_files(self) -> Iterator[Part]:
        """Yield a `Part` for each object under the prefix."""
        return (Part(item["path"], item["size"], item["e_tag"] or "") for item in self.list_objects())

    def get_key(self, relative_path: str) -> str:
        """Return the object key of `relative_path` under the prefix."""
        return f"{self.key}/{relative_path}".lstrip("/")

    def read_part(self, part: Part) -> Iterator[bytes]:
        """Yield the content of `part` in chunks. Fail if its ETag has changed."""
        options = {"if_match": part.version} if part.version else {}
        yield from self.store.get(self.get_key(part.path), options=options).stream()

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the client's exceptions to errors that do not contain the URI."""
        errors = self._obstore.exceptions
        try:
            yield
        except FileNotFoundError:
            raise RefusedError("does not exist at that URI", file=self.name) from None
        except errors.PreconditionError:
            raise GovernanceError(f"{self.name} changed while it was being read; try again") from None
        except errors.PermissionDeniedError, errors.UnauthenticatedError:
            raise GovernanceError(f"{self.name}: access was denied; check the credentials") from None
        except errors.InvalidPathError, ValueError:
            raise RefusedError("the URI is not valid", file=self.name) from None
        except errors.BaseError as error:
            status = re.search(r"status code: (\d{3})", str(error))
            detail = f"HTTP {status[1]}" if status else type(error).__name__
            raise GovernanceError(
                f"{self.name}: the request failed ({detail}); check the endpoint, region and credentials"
            ) from None
