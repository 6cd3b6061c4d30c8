"""Voices outlast restarts and releases, in a folder and in Redis."""

import asyncio
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest
import redis

from gateway.broker.redis import RedisBroker
from gateway.errors import ApiError
from gateway.storage.backends import FolderVoiceStorage, RedisVoiceStorage
from gateway.storage.migration import separate_stores
from gateway.storage.voices import CustomVoices, as_sample
from tests.api.calls import SPEECH, pcm_of, refusal
from tests.servers import RedisServer, launch, wait_until
from tests.voices.calls import VOICES, upload

# As the first release stored it. Never change these.
ID = "voice_0123456789abcdef01234567"
RECORD_1 = (
    b'{"format":1,"name":"Zo\xc3\xab","type":"audio_sample","created_at":1790000000.5,'
    b'"sha256":"6d1e4904d7ad52298e9f329ef739dfdb1ea033af5bbca23790841ef1d1cab3ee","consent":"cons_1"}'
)
AUDIO_1 = b"\x00\x00\xff\x7f\x00\x80"


@pytest.fixture(params=["folder", "redis"])
async def place(request, tmp_path, anyio_backend):
    """A store with room for three, and a function that puts a voice straight into its documented place."""
    if request.param == "folder":

        def plant(id, record, audio):
            folder = tmp_path / "voices/open"
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{id}.json").write_bytes(record)
            (folder / f"{id}.pcm").write_bytes(audio)

        yield CustomVoices(FolderVoiceStorage(tmp_path), 3), plant
        return
    url = request.getfixturevalue("redis_server").url

    def plant(id, record, audio):
        with redis.Redis.from_url(url) as client:
            client.hset("gateway:voices:open:records", id, record)
            client.hset("gateway:voices:open:audio", id, audio)

    broker = RedisBroker(url)
    yield CustomVoices(RedisVoiceStorage(broker), 3), plant
    await broker.close()


@pytest.mark.anyio
async def test_a_version_1_voice_opens_beside_damaged_and_newer_ones(place):
    store, plant = place
    plant(ID, RECORD_1, AUDIO_1)
    plant("voice_cut", RECORD_1[:40], AUDIO_1)
    plant("voice_binary", b'{"format":1,"name":"\xff"}', AUDIO_1)
    plant("voice_newer", b'{"format":999,"names":[]}', AUDIO_1)
    listing = await store.list("")
    record = listing.records[listing.find("ZOË")]
    assert (record.name, record.type, record.created_at, record.consent) == (
        "Zoë",
        "audio_sample",
        1790000000.5,
        "cons_1",
    )
    assert (await store.sample("", ID, record)).pcm == AUDIO_1
    for id, cause in (("voice_cut", "damaged"), ("voice_binary", "damaged"), ("voice_newer", "format 999")):
        with pytest.raises(ApiError, match=cause):
            listing.find(id)
        assert await store.remove("", id)
    assert not (await store.list("")).unreadable


@pytest.mark.anyio
async def test_the_limit_holds_for_each_tenant_however_voices_race(place):
    store, _ = place
    adds = [store.add(tenant, "Joe", as_sample(AUDIO_1), consent="c", prompt=None) for tenant in "ab" * 5]
    results = await asyncio.gather(*adds, return_exceptions=True)
    assert [result.code for result in results if isinstance(result, ApiError)] == ["limit_exceeded"] * 4
    assert [len((await store.list(tenant)).records) for tenant in "abc"] == [3, 3, 0]


@pytest.mark.anyio
async def test_a_write_that_fails_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr("pathlib.Path.replace", full)
    with pytest.raises(ApiError, match="No space left"):
        await CustomVoices(FolderVoiceStorage(tmp_path), 3).add("", "Joe", as_sample(AUDIO_1), consent="c", prompt=None)
    assert os.listdir(tmp_path / "voices/open") == []


def test_clients_are_told_of_damage_and_other_voices_still_work(studio):
    record, audio, sound = (upload(studio.client, name).id for name in ("Record", "Audio", "Sound"))
    next(studio.folder.rglob(f"{record}.json")).write_text("{")
    next(studio.folder.rglob(f"{audio}.pcm")).write_text("oops")
    listing = studio.http.get(VOICES).json()
    assert [voice["id"] for voice in listing["data"] + listing["unreadable"]] == [audio, sound, record]
    for voice in (record, audio):
        assert "damaged" in refusal(studio.http.post(SPEECH, json={"input": "Hi.", "voice": voice}), 500)["message"]
    assert "cannot be read" in refusal(studio.http.post(SPEECH, json={"input": "Hi.", "voice": "Record"}))["message"]
    assert pcm_of(studio, "Hi.", voice=sound)


@contextmanager
def listening(*arguments, env=None):
    """The API alone is enough to keep voices, so no worker is waited for."""
    config = 'serve = ["ears"]\nmodels.ears = { family = "tests.fakes", task = "transcription" }'
    with launch(*arguments, "--port", "0", config=config, env=env) as server:
        yield server


def test_serve_finds_its_voices_after_a_restart(tmp_path):
    with listening("serve", "--data-dir", tmp_path / "new folder") as server:
        voice = upload(server.client, "Joe")
        assert "ffmpeg" not in server.log()
    with listening("serve", env={"GATEWAY_DATA_DIR": str(tmp_path / "new folder")}) as server:
        assert server.http.get(VOICES).json()["data"] == [voice.to_dict()]


def test_api_keeps_its_voices_in_redis_for_good(redis_server):
    with listening("api", "--redis", redis_server.url) as server, redis.Redis.from_url(redis_server.url) as client:
        voice = upload(server.client, "Joe")
        assert server.http.get(f"{VOICES}/joe").json() == voice.to_dict()
        lasting = {key for key in client.keys("gateway:voices:*") if client.ttl(key) == -1}
        assert lasting == {b"gateway:voices:open:records", b"gateway:voices:open:audio"}
        server.client.audio.voices.delete(voice.id)
        assert not client.keys("gateway:voices:*")


@pytest.mark.parametrize("old_one", ["queue", "voices"])
def test_data_from_one_shared_redis_is_sorted_into_two(tmp_path, old_one):
    """Compose hands the old Redis to the voices, and another fleet may keep it for the queue."""
    id = "resp_" + "0" * 24
    on_disk = "--dir", tmp_path, "--appendonly", "yes", "--appendfsync", "always"
    with RedisServer(*on_disk) as old, RedisServer() as new, redis.Redis.from_url(old.url) as client:
        client.hset("gateway:voices:open:records", ID, RECORD_1)
        client.hset("gateway:voices:open:audio", ID, AUDIO_1)
        client.set(f"gateway:1:value:response::{id}", '{"response":{"text":"A private word"},"input":[]}', ex=600)
        client.rpush("gateway:1:group:response::all", f"50 gateway:1:value:response::{id}")
        client.expire("gateway:1:group:response::all", 600)
        client.set("gateway:recordings:a:rtc_1", "Ogg", ex=600)
        client.set("gateway:1:job:1", "A private word", ex=600)
        queue, voices = (old, new) if old_one == "queue" else (new, old)
        with listening("api", "--redis", queue.url, "--voices-redis", voices.url) as server:
            wait_until(lambda: server.http.get(f"{VOICES}/Zoë").is_success)
            wait_until(lambda: server.http.get(f"/v1/responses/{id}").is_success)
            with redis.Redis.from_url(queue.url) as queued, redis.Redis.from_url(voices.url) as kept:
                wait_until(lambda: not queued.keys("gateway:voices:*") and not kept.keys("gateway:1:*"))
                assert kept.hget("gateway:voices:open:audio", ID) == AUDIO_1
                wait_until(lambda: not queued.keys("gateway:recordings:*"))
                assert kept.get(key := "gateway:recordings:a:rtc_1") == b"Ogg" and 0 < kept.ttl(key) <= 600
                assert queued.llen("gateway:1:group:response::all") == 1
            if old is voices:
                wait_until(lambda: subprocess.run(["grep", "-rqs", "private", tmp_path]).returncode == 1)


@pytest.mark.anyio
@pytest.mark.parametrize("kind", ["folder", "redis"])
async def test_recordings_are_counted_by_tenant_until_they_are_deleted(kind, tmp_path, redis_server):
    broker = RedisBroker(redis_server.url)
    store = (FolderVoiceStorage(tmp_path) if kind == "folder" else RedisVoiceStorage(broker)).recordings
    for tenant, id, size in (("a", "rtc_1", 1), ("a", "rtc_2", 20), ("a", "rtc_3", 300), ("b", "rtc_4", 4000)):
        await store.put(tenant, id, bytes(size), 600)
    await store.delete("a", "rtc_2")
    assert await store.size_bytes("a") == 301
    await broker.close()


@pytest.mark.anyio
async def test_two_names_for_one_redis_lose_nothing(redis_server):
    queue, voices = RedisBroker(redis_server.url), RedisBroker(f"{redis_server.url}/0")
    await RedisVoiceStorage(queue).add("", ID, RECORD_1, AUDIO_1, limit=1)
    await queue.put("key", b"value", 60)
    await separate_stores(queue, voices)
    assert (await RedisVoiceStorage(voices).records(""), await queue.get("key")) == ({ID: RECORD_1}, b"value")
    await asyncio.gather(queue.close(), voices.close())


@pytest.mark.anyio
async def test_a_file_in_place_of_the_folder_is_an_error_and_not_an_empty_list(tmp_path):
    (tmp_path / "voices").touch()
    with pytest.raises(ApiError, match="folder of voices: Not a directory"):
        await CustomVoices(FolderVoiceStorage(tmp_path), 3).list("")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits on a running process")
def test_a_full_temporary_folder_is_named_and_the_server_goes_on(redis_server):
    """A limit on the size of the process's files stands in for the full disk."""
    with listening("api", "--redis", redis_server.url) as server:
        psutil.Process(server.process.pid).rlimit(psutil.RLIMIT_FSIZE, (500_000, 500_000))
        reply = server.http.post(VOICES, data={"name": "Joe"}, files={"audio_sample": bytes(1_200_000)})
        assert "temporary folder" in refusal(reply, 507)["message"] and "TMPDIR" in server.log()
        assert upload(server.client, "Joe").name == "Joe"
