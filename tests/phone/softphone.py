"""Debian's baresip, on loopback, with a file as its microphone."""

import json
import shutil
import socket
import subprocess
import tempfile
import wave
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import soxr

from gateway.media.pcm import from_pcm16, to_pcm16
from tests.servers import free_port, wait_until

_RATES = {"g711": 8000, "g722": 16_000, "opus": 48_000}
_CONFIG = """
sip_listen 127.0.0.1:{port}
net_interface 127.0.0.1
rtp_ports 32768-60999
dns_server 127.0.0.1:9
module_path /usr/lib/baresip/modules
module {codec}.so
module aufile.so
module aubridge.so
module sndfile.so
module_tmp account.so
module_app menu.so
module_app ctrl_tcp.so
ctrl_tcp_listen 127.0.0.1:{control_port}
audio_source aufile,{folder}/microphone.wav
audio_player aubridge,nowhere
audio_alert aubridge,nowhere
opus_stereo no
opus_sprop_stereo no
snd_path {folder}
"""


class Softphone:
    def __init__(self, folder, port, control):
        self.uri, self._folder, self._control = f"sip:phone@127.0.0.1:{port}", folder, control.makefile("rwb")

    def do(self, command, params=""):
        message = json.dumps({"command": command, "params": params}).encode()
        self._control.write(b"%d:%b," % (len(message), message))
        self._control.flush()

    def until(self, kind):
        while True:
            size = b"".join(iter(lambda: self._control.read(1) or b":", b":"))
            if (event := json.loads(self._control.read(int(size) + 1)[:-1])).get("type") == kind:
                return event

    def heard(self, rate=24_000):
        """All that it has been played so far."""
        files = sorted(self._folder.glob("*-dec.wav"))
        data = files[0].read_bytes() if files else b""
        if len(data) <= 44:
            return np.zeros(1, np.float32)
        return soxr.resample(from_pcm16(data[44:]), int.from_bytes(data[24:28], "little"), rate)


@contextmanager
def softphone(says=b"", codec="g711", port=None):
    """`says` is 24 kHz PCM, which it plays as a call begins. It answers calls by itself."""
    if not shutil.which("baresip"):
        pytest.skip("needs Debian's baresip-core")
    with tempfile.TemporaryDirectory() as name:
        folder, port, control_port, rate = Path(name), port or free_port(), free_port(), _RATES[codec]
        (folder / "config").write_text(_CONFIG.format(port=port, control_port=control_port, folder=name, codec=codec))
        (folder / "accounts").write_text("<sip:phone@127.0.0.1>;regint=0;answermode=auto\n")
        with wave.open(str(folder / "microphone.wav"), "wb") as file:
            file.setparams((1, 2, rate, 0, "NONE", ""))
            file.writeframes(to_pcm16(soxr.resample(from_pcm16(says), 24_000, rate)) + bytes(180 * rate))

        def connect():
            assert process.poll() is None, "baresip ended"
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", control_port), timeout=60)

        with (folder / "log").open("w") as log:
            process = subprocess.Popen(["baresip", "-f", name], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            with wait_until(connect) as control:
                yield Softphone(folder, port, control)
        except BaseException:
            print((folder / "log").read_text(errors="replace")[:3000])
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
            process.wait()
