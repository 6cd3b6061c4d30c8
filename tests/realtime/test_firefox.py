"""The code in docs/webrtc.md, in Firefox, directly and through coturn.

Firefox ignores loopback, so this file runs itself in a network namespace of its own, which has no way out.
"""

import json
import queue
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.fakes import FAKES
from tests.servers import ROOT, launch

ADDRESS = "10.9.0.1"
NETWORK = f"""set -e; ip link set lo up; ip link add eth0 type veth peer name eth1; ip addr add {ADDRESS}/24 dev eth0
ip link set eth0 up; ip link set eth1 up; ip route add default dev eth0"""
TURN = f"""
webrtc.ice_servers = [{{ url = "turn:{ADDRESS}:3478", username = "ann", credential = "secret" }}]
webrtc.allowed_networks = ["10.9.0.0/24"]
"""
PREFERENCES = "media.navigator.streams.fake", "media.navigator.permission.disabled"
# Makes one call as the docs do, asks for a reply, and reports once its sound has come. Through TURN, the server's own
# addresses are taken out of its answer, as if a firewall hid them, and it is not told
# that the browser is Firefox.
PAGE = """<script type="module">
const report = (result) => fetch("/", { method: "POST", body: JSON.stringify(result) });
const { setRemoteDescription, createDataChannel } = RTCPeerConnection.prototype;
for (const relayed of [false, true]) try {
  RTCPeerConnection.prototype.setRemoteDescription = function ({ type, sdp }) {
    const hidden = relayed ? /a=candidate.* typ (host|srflx).*\\r\\n/g : /a=candidate.* typ relay.*\\r\\n/g;
    return setRemoteDescription.call(this, { type, sdp: sdp.replace(hidden, "") });
  };
  const name = relayed ? "-" : "mozilla";
  const fetch = (url, request) => window.fetch(url, { ...request, body: request.body.replace("mozilla", name) });
  let channel;
  RTCPeerConnection.prototype.createDataChannel = function (name) {
    return (channel = createDataChannel.call(this, name));
  };
  const secret = "key", iceServers = relayed ? [{ urls: "stun:10.9.0.1:3478" }] : [];
  SAMPLE
  await new Promise((opened, failed) => {
    channel.onopen = opened;
    peer.onconnectionstatechange = () => peer.connectionState === "failed" && failed("The connection failed.");
  });
  channel.send(JSON.stringify({ type: "response.create", response: { instructions: "Say exactly this: One two." } }));
  await new Promise((played) => (channel.onmessage = ({ data }) => data.includes("buffer.stopped") && played()));
  const stats = [...(await peer.getStats()).values()];
  const pair = stats.find((each) => each.type === "candidate-pair" && each.selected);
  const route = stats.find((each) => each.id === pair.remoteCandidateId).candidateType;
  await report({ route, packets: stats.find((each) => each.type === "inbound-rtp").packetsReceived });
  peer.close();
} catch (error) {
  await report({ error: String(error) });
}
</script>"""


def test_firefox_calls_a_server_on_loopback_directly_and_through_turn():
    if not all(map(shutil.which, ("firefox-esr", "turnserver", "unshare", "ip"))):
        pytest.skip("needs Debian's firefox-esr, coturn and iproute2")
    inside = ["unshare", "--map-root-user", "--net", "sh", "-c"]
    if subprocess.run([*inside, NETWORK], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    command = f"{NETWORK}; {sys.executable} -m tests.realtime.test_firefox"
    run = subprocess.run([*inside, command], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    calls = json.loads(run.stdout)
    assert [call.get("route", call) for call in calls] == ["host", "relay"]
    assert all(call["packets"] >= 10 for call in calls)


def make_calls():
    sample, results = re.search(r"```js\n(.*?)```", (ROOT / "docs/webrtc.md").read_text(), re.DOTALL)[1], queue.Queue()

    class Page(BaseHTTPRequestHandler):
        def do_GET(self, page=PAGE):
            self.send_response(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(page.replace("SAMPLE", sample).encode())

        def do_POST(self):
            results.put(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.do_GET("")

    def start(*command):
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL, env={"HOME": folder}))
        stack.callback(process.terminate)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        Path(folder, "user.js").write_text("".join(f'user_pref("{name}", true);\n' for name in PREFERENCES))
        files = f"--db={folder}/db", f"--pidfile={folder}/pid", "--log-file=stdout"
        options = "-n", "-a", "--no-tls", "--no-dtls", "--no-cli", "--user=ann:secret", "--realm=test", "-L", ADDRESS
        start(shutil.which("turnserver"), *files, *options)
        server = stack.enter_context(launch("serve", config=FAKES + TURN, env={"GATEWAY_API_KEYS": "key"}))
        server.wait_for_log("is ready at")
        threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", 8080), Page).serve_forever, daemon=True).start()
        start(shutil.which("firefox-esr"), "--headless", "--no-remote", "--profile", folder, "http://127.0.0.1:8080/")
        return [results.get(timeout=120) for _ in range(2)]


if __name__ == "__main__":
    print(json.dumps(make_calls()))
