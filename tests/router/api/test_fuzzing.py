"""schemathesis sends what the OpenAPI document allows, and what it does not."""

import hypothesis
import pytest
import schemathesis

from router.api.fake_engine import serve
from router.api.test_tools import ROOMY
from router.tools.models import tokenizer_of


@pytest.fixture(scope="module")
def document():
    with serve(tokenizer_of("granite-4"), ROOMY) as server:
        yield schemathesis.openapi.from_url(f"{server.http.base_url}/api-doc/openapi.json")


schema = schemathesis.pytest.from_fixture("document")


@schema.parametrize()
@hypothesis.settings(
    max_examples=20, derandomize=True, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)
def test_no_request_gets_a_server_error(case):
    case.call_and_validate(checks=[schemathesis.checks.not_a_server_error])
