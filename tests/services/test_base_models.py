"""`copy.replace` on the model base classes."""

from copy import replace

import pytest

from governance.base_models import ConfigModel, StoredModel


@pytest.mark.parametrize("base_class", [ConfigModel, StoredModel])
def test_replace_rejects_unknown_field_names(base_class):
    class Model(base_class):
        row_count: int

    assert replace(Model(row_count=1), row_count=2) == Model(row_count=2)
    with pytest.raises(TypeError, match="Model has no field rows"):
        replace(Model(row_count=1), rows=2)
