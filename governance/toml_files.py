"""Reading user-written TOML files: policies, dossiers, settings and submissions."""

import os
import re
import tomllib
import unicodedata
from difflib import unified_diff
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
lazy from charset_normalizer import from_bytes

from governance.errors import RefusedError, suggest_nearest
from governance.filesystem import URI_PREFIX, FilePath

MAX_BYTES = 2_000_000


def decode_text(data: bytes, file: str, encoding: str | None = None) -> str:
    """Decode `data` from `file` as UTF-8, UTF-16 with a BOM, or `encoding` (default: Windows-1252)."""
    encodings = ["utf-8", "utf-16", encoding or "windows-1252"]
    if encoding and encoding.startswith(("utf", "iso2022")):
        encodings = [encoding.removesuffix("-sig")]  # Text in these can also be valid UTF-8.
    # Tables exceed the detector's noise threshold, so it is disabled. Valid UTF-8 takes precedence.
    matches = from_bytes(data, cp_isolation=encodings, threshold=100)
    match = min(matches, key=lambda match: "utf_8" not in match.could_be_from_charset, default=None)
    if match is None:
        raise RefusedError(f"is not text in {' or '.join(encodings)}", file=file)
    return str(match)


def read_text(path: FilePath) -> str:
    """Read the local file at `path`, of at most `MAX_BYTES`, with line breaks normalised to LF."""
    if re.match(URI_PREFIX, os.fspath(path)):  # The message omits the URI, which may contain credentials.
        raise RefusedError("only tables can be read from a URI; a TOML or JSON file must be local")
    name = Path(path).name
    try:
        with Path(path).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"cannot be read: {error.strerror}", file=name) from error
    if len(data) > MAX_BYTES:
        raise RefusedError(f"is larger than the limit of {MAX_BYTES:,} bytes", file=name)
    return decode_text(data, name).replace("\r\n", "\n").replace("\r", "\n")


def diff_texts(old: str, new: str) -> str:
    """Return the unified diff from `old` to `new`."""
    return "\n".join(unified_diff(old.splitlines(), new.splitlines(), "before", "after", lineterm=""))


def parse_toml[M: BaseModel](text: str, model: type[M], file: str) -> M:
    """Parse the TOML `text` as `model`. `file` is its name in error messages."""
    try:
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise RefusedError(
            f"is not valid TOML: {error}{_describe_non_ascii_character(text, str(error))}", file=file
        ) from error
    return validate_model(data, model, file)


def _describe_non_ascii_character(text: str, error_message: str) -> str:
    """Name a non-ASCII character at the position in `error_message`, such as a typographic quote."""
    position = re.search(r"line (\d+), column (\d+)", error_message)
    if not position:
        return ""
    line = text.split("\n")[int(position[1]) - 1]
    character = line[int(position[2]) - 1 :][:1]
    if character.isascii():
        return ""
    return f"; found a {unicodedata.name(character, 'non-ASCII character').lower()} at that position"


def read_toml[M: BaseModel](path: FilePath, model: type[M]) -> M:
    """Read the TOML file at `path` as `model`."""
    return parse_toml(read_text(path), model, Path(path).name)


def validate_model[M: BaseModel](data: object, model: type[M], file: str | None = None) -> M:
    """Validate `data` from `file` as `model`. The error names the invalid keys, but not their values."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        messages_by_key: dict[str, str] = {}
        for error_details in error.errors():
            key_path, valid_keys = _resolve_error_location(model, data, error_details["loc"])
            message = error_details["msg"].removeprefix("Value error, ")
            if error_details["type"] == "extra_forbidden":
                message = "unknown key" + suggest_nearest(str(error_details["loc"][-1]), valid_keys)
            elif error_details["type"] == "missing":
                message = "is missing"
            # Each member of a union reports an error; keep the first for each key.
            messages_by_key.setdefault(key_path, f"{key_path}: {message}" if key_path else message)
        raise RefusedError("\n  ".join(list(messages_by_key.values())[:10]), file=file) from None


def _resolve_error_location(
    model: type[BaseModel], data: Any, location: tuple[int | str, ...]
) -> tuple[str, list[str]]:
    """Return the key path of pydantic's `location` in `data`, and the valid keys of its table."""
    key_path = ""
    models = [model]
    valid_keys: list[str] = []
    for part in location:
        valid_keys = [key for table_model in models for key in table_model.model_fields]
        if isinstance(part, int) and isinstance(data, list) and part < len(data):
            data = data[part]
            key_path += f"[{data.get('id', part + 1) if isinstance(data, dict) else part + 1}]"
        elif isinstance(data, dict) and (part in data or part in valid_keys):
            data = data.get(part)
            key_path += f".{part}"
            if part in valid_keys:
                fields = [
                    table_model.model_fields[str(part)]
                    for table_model in models
                    if part in table_model.model_fields
                ]
                models = [
                    nested_model for field in fields for nested_model in _list_nested_models(field.annotation)
                ]
    return key_path.lstrip("."), valid_keys


def _list_nested_models(annotation: Any) -> list[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    return [model for argument in get_args(annotation) for model in _list_nested_models(argument)]
