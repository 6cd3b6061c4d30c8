"""The rules of a port whose protocol carries no API key."""

import pytest

from gateway.config import read_config
from gateway.config.listeners import Listener
from gateway.errors import SetupError


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ('listen = "0.0.0.0:10300"', "allowed_networks"),
        ('listen = "[::]:10300"', "allowed_networks"),
        ('listen = "10300"', "address and a port"),
        ('listen = "tcp://127.0.0.1:10300"', "address and a port"),
        ('listen = "127.0.0.1:99999"', "address and a port"),
        ('allowed_networks = ["home"]', "'home'"),
    ],
)
def test_a_table_that_is_open_or_unreadable_is_refused(tmp_path, table, cause):
    (tmp_path / "gateway.toml").write_text(f"[wyoming]\n{table}")
    with pytest.raises(SetupError, match=f"{cause}.*wyoming"):
        read_config(tmp_path / "gateway.toml")


def test_only_the_allowed_networks_are_admitted():
    home, local = Listener("[::]:1", ["192.168.1.0/24"]), Listener("localhost:1")
    peers = ["192.168.1.7", "::ffff:192.168.1.7", "192.168.2.7", "127.0.0.1"]
    assert [home.admits(peer) for peer in peers] == [True, True, False, False]
    assert [local.admits(peer) for peer in peers] == [False, False, False, True]


@pytest.mark.parametrize(("key", "names"), [(None, ["home"]), ("sk-secret", ["home"]), ("sk-secret", [])])
def test_the_key_must_be_one_of_the_servers(key, names):
    with pytest.raises(SetupError, match=r"wyoming\.key") as refusal:
        Listener("127.0.0.1:1", key=key).check_key("wyoming", names)
    assert "sk-secret" not in str(refusal.value)
