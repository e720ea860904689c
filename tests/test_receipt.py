import json
import pickle
from pathlib import Path

import pytest

import gpusluice as gs


@pytest.fixture
def receipt(framework, path):
    with gs.open(path, route="buffered") as file:
        return file.read_into(framework.poisoned(5000))


def test_it_names_the_route_and_the_device(framework, receipt):
    assert (receipt.bytes, receipt.routes, receipt.requested) == (5000, {"buffered": 5000}, "buffered")
    assert receipt.device["kind"] == ("cuda" if framework.on_gpu else "cpu")
    assert "buffered" in str(receipt)
    assert not hasattr(receipt, "no_such_key")


def test_it_follows_the_published_schema(receipt):
    jsonschema = pytest.importorskip("jsonschema", reason="needs jsonschema")
    schema = json.loads((Path(__file__).parent.parent / "schema/receipt.schema.json").read_text())
    jsonschema.validate(receipt.to_dict(), schema)


def test_it_survives_json_and_pickle(receipt):
    for copy in (gs.Receipt.from_json(receipt.to_json()), pickle.loads(pickle.dumps(receipt))):
        assert (copy.legs, copy.seconds) == (receipt.legs, pytest.approx(receipt.seconds))
    with pytest.raises(ValueError, match="not a receipt"):
        gs.Receipt.from_json("{}")
