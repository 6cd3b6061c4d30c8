"""Every route, with requests that schemathesis makes from the server's own /openapi.json."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from tests.fuzz.inputs import ROUNDS

schemathesis.serializer.alias("application/sdp", "text/plain")


@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_gets_a_500_or_hangs(fake, mode):
    schema, answered = schemathesis.openapi.from_dict(fake.http.get("/openapi.json").json()), set()
    operations = [each.ok() for each in schema.get_all_operations()]
    # Only a request that has a body or a parameter can be made wrong.
    operations = [each for each in operations if mode is GenerationMode.POSITIVE or each.body or each.query]
    for operation in operations:

        @settings(
            max_examples=3 * max(1, ROUNDS),
            derandomize=not ROUNDS,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        # None holds a URL that the server would fetch.
        @given(
            operation.as_strategy(generation_mode=mode).filter(lambda case: "//" not in str(case.body)), st.booleans()
        )
        def send(case, takes_default_model):
            if takes_default_model and isinstance(case.body, dict):
                case.body.pop("model", None)
            reply = case.call(base_url=fake.url, timeout=60)
            assert reply.status_code < 500, f"{case.as_curl_command()}\n{reply.text}"
            answered.add(case.operation.label)

        send()
    assert answered == {each.label for each in operations} > {"POST /v1/chat/completions"}
