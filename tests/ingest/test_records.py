"""Records with a field that exceeds the csv module's size limit."""

import csv
import random

import pytest

from governance.ingest.readers.records import QuoteError, _parse_long_record, parse_quoted_records

DEFAULT_FIELD_LIMIT = 131_072


def test_long_fields_are_parsed_without_changing_the_process_wide_limit(parse_batch):
    note = "x" * (DEFAULT_FIELD_LIMIT + 1)
    body = f'1,0.5,"{note}\n""a"""\n2,0.25,{note}\n3,1,c\n'
    assert list(parse_quoted_records(body.encode(), ",")) == [
        (1, ["1", "0.5", f'{note}\n"a"']),
        (3, ["2", "0.25", note]),
        (4, ["3", "1", "c"]),
    ]
    assert parse_batch(f"id,score,note\n{body}").cases.score.tolist() == [0.5, 0.25, 1]
    assert csv.field_size_limit() == DEFAULT_FIELD_LIMIT


@pytest.mark.parametrize("separator", ",;\t| ")
def test_the_long_record_parser_agrees_with_the_csv_module(separator):
    rng = random.Random(0)
    for _ in range(3000):
        text = "".join(rng.choices(["é", '"', '"', separator, " ", "\n"], k=rng.randrange(12))) + "\n"
        reader = csv.reader(text.splitlines(True), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            expected = next(reader) or [""]
        except csv.Error:
            with pytest.raises(QuoteError):
                _parse_long_record(text.encode(), 0, separator, 1)
        else:
            assert _parse_long_record(text.encode(), 0, separator, 1)[0] == expected, text
