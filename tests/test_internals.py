"""Fails when a library changes a private part that we use. Mend the module that each test names, and then the test."""

import inspect

import pytest
from aioice import Connection
from aioice.ice import StunProtocol, server_reflexive_candidate
from aiortc import RTCIceTransport, RTCRtpReceiver
from uvicorn import Server
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

USED = {
    "gateway/realtime/transports/aiortc_internals.py": {
        RTCIceTransport: ["self._connection = gatherer._connection"],
        RTCRtpReceiver: ["self.__jitter_buffer = ", "self.__jitter_buffer.add("],
    },
    "gateway/realtime/transports/aioice_internals.py": {
        Connection: ["self._protocols: ", "def data_received(", "def check_incoming(", "def get_component_candidates("],
        StunProtocol: ["self.local_candidate", "self.receiver.data_received("],
        server_reflexive_candidate: ["stun_server: tuple[str, int]"],
    },
    "gateway/http/uvicorn_internals.py": {
        Server: ["self.server_state = ", "self.servers", "def capture_signals(", "async def shutdown("],
        HttpToolsProtocol: ["def _should_upgrade(", "def _get_upgrade(", "def _unset_keepalive_if_required("],
        RequestResponseCycle: ["not self.response_complete and not self.disconnected"],
    },
}


@pytest.mark.parametrize("module", USED)
def test_the_private_parts_are_still_there(module):
    missing = [text for part, texts in USED[module].items() for text in texts if text not in inspect.getsource(part)]
    assert not missing
