import json

import pytest
from rehost.deployments.ingress.endpoints import shadow
from rehost.handlers import Response


@pytest.mark.parametrize("count", [10, 100_000])
@pytest.mark.parametrize(("last", "differs"), [(1.000001, False), (2.0, True)])
def test_replies_compare_alike_in_the_ingress_and_outside_it(count, last, differs):
    expected, found = (
        Response(json.dumps([0.5] * count + [each]).encode(), "application/json")
        for each in (1.0, last)
    )
    assert shadow._differs(expected, found) == differs
