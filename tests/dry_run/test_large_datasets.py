"""A large Hugging Face dataset is prepared from a sample."""

import pytest

pytestmark = pytest.mark.stacks


def test_a_sample_keeps_the_length_and_the_longest_row(dry):
    result = dry("""
        import datasets
        rows = [[{"content": "x" * (900 if row == 77_777 else 5)}] for row in range(100_000)]
        prepared = []
        def tokenize(row):
            prepared.append(None)
            return {"length": len(row["messages"][0]["content"])}
        data = datasets.Dataset.from_dict({"messages": rows}).shuffle().map(tokenize).filter(lambda row: row["length"])
        print(len(data), max(data.to_dict()["length"]), len(prepared) <= 5000)
    """)
    assert result.printed == ["100000 900 True"]
