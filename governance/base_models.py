"""Base classes of the pydantic models. Validators are built on first use, to keep start-up short."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    def __replace__(self, **changes: Any) -> Self:
        """Implement `copy.replace`. Unlike pydantic, reject names in `changes` that are not fields."""
        if unknown_names := changes.keys() - type(self).model_fields.keys():
            raise TypeError(f"{type(self).__name__} has no field {', '.join(sorted(unknown_names))}")
        return self.model_copy(update=changes)


class ConfigModel(_FrozenModel):
    """A model of user-written configuration. Unknown keys are validation errors."""

    model_config = ConfigDict(extra="forbid")


class StoredModel(_FrozenModel):
    """A model stored in the audit log. Entries are never rewritten, so a new field needs a default."""
