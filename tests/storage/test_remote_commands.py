"""Everything that takes a folder takes an s3:// URL, and shows or stores no key."""

import json
import logging
import pickle
import threading
import traceback
import urllib.request
from urllib.parse import quote

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from s3_server import BUCKET, KEY, SECRET
from toys import Counter, assert_same, make_episode, marks, play

import collector
from collector._redaction import redact, split_url
from collector.cli.main import main
from collector.errors import CollectorError
from collector.view.server import Viewer

pytest_plugins = ["s3_fixtures"]
TOKEN = "dummy-session-token-0123456789"
SECRETS = (KEY, SECRET, quote(SECRET, safe=""), TOKEN)


def assert_clean(text):
    assert [secret for secret in SECRETS if secret in text] == [], text[:2000]


def everything_in(error):
    """The text of an error and of all that it links to, also where a traceback would hide it."""
    links = filter(None, (error.__cause__, error.__context__))
    return " ".join([repr(error), str(error), repr(vars(error)), *map(everything_in, links)])


def with_keys(url):
    return url.replace("s3://", f"s3://{KEY}:{SECRET}@")


@pytest.fixture
def run(s3, s3_url, capfd, tmp_path, monkeypatch):
    """Runs a command whose URLs hold the keys. Neither its output nor the bucket may get them."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        words = [with_keys(str(word)) for word in words]
        words += ["--storage-option", f"endpoint_url={s3.options['endpoint_url']}"]
        found = main([*words, "--storage-option", "retry_seconds=60"])
        output = "".join(capfd.readouterr())
        assert found == status, output
        assert_clean(output)
        return output

    yield run
    for key in s3.keys(s3_url):
        assert_clean(key + s3.get(f"{s3_url}/{key}").decode("latin-1"))
    assert not list(tmp_path.glob("s3:*"))  # No URL was taken for a local path.


@pytest.fixture
def dataset(s3):
    return lambda url: collector.Dataset(url, storage_options=s3.options)


def write(s3, url, format="parquet", count=6):
    with collector.Writer(url, format, flush_seconds=0, storage_options=s3.options) as writer:
        for mark in range(count):
            writer.write(make_episode(mark=mark), terminated=True)


def test_collect_info_verify_and_replay(run, s3_url, dataset):
    run("collect", "CartPole-v1", s3_url, "--episodes", 3, "--seed", 0, "--format", "hdf5")
    run("collect", "CartPole-v1", s3_url, "--episodes", 2, "--workers", 2)
    assert json.loads(run("info", s3_url, "--json"))["episodes"] == len(dataset(s3_url)) == 5
    assert s3_url in run("info", s3_url)
    assert "5 episodes" in run("verify", s3_url, "--alignment")
    run("replay", s3_url)


def test_convert_and_split(run, s3, s3_url, dataset, format, tmp_path):
    write(s3, f"{s3_url}/a")
    run("convert", f"{s3_url}/a", f"{s3_url}/b", "--format", format)
    run("convert", f"{s3_url}/b", tmp_path / "c", "--format", "npz")
    run("convert", tmp_path / "c", f"{s3_url}/d", "--format", format)
    for mark, episode in enumerate(dataset(f"{s3_url}/d")):
        assert_same(episode, make_episode(mark=mark))
    run("convert", tmp_path / "c", f"{s3_url}/d", "--format", format, status=1)  # Not empty.
    run("split", f"{s3_url}/d", f"{s3_url}/train", f"{s3_url}/test", "--fraction", 0.5)
    assert sorted(marks(dataset([f"{s3_url}/train", f"{s3_url}/test"]))) == list(range(6))


def test_an_interrupted_conversion_leaves_a_clean_marker_and_resumes(s3, s3_url, s3_proxy, dataset):
    write(s3, f"{s3_url}/a")
    source, target = with_keys(f"{s3_url}/a"), with_keys(f"{s3_url}/b")
    options = {"endpoint_url": s3_proxy.options["endpoint_url"], "retry_seconds": 0}
    s3_proxy.fail(None, None, *[503] * 100, method="PUT")  # After the marker and one shard.
    with pytest.raises(CollectorError) as caught:
        collector.convert(source, target, format="npz", storage_options=options)
    s3_proxy.fail()
    (marker,) = (key for key in s3.keys(f"{s3_url}/b") if key.endswith(".json"))
    assert_clean(everything_in(caught.value) + s3.get(f"{s3_url}/b/{marker}").decode())
    assert_clean(repr(collector.convert(source, target, format="npz", storage_options=options)))
    assert marks(dataset(f"{s3_url}/b")) == list(range(6))


@pytest.mark.parametrize("foreign", ["planet", "dreamer", "dreamerv3", "minari", "d4rl", "lerobot"])
def test_exports_and_foreign_sources(run, s3, s3_url, dataset, foreign):
    write(s3, f"{s3_url}/a", count=2)
    more = ["--fps", 10, "--task", "count"] if foreign == "lerobot" else []
    run("convert", f"{s3_url}/a", f"{s3_url}/out", "--format", foreign, *more)
    assert not [key for key in s3.keys(f"{s3_url}/out") if key.startswith(".")]
    source = f"{s3_url}/out/dataset.hdf5" if foreign == "d4rl" else f"{s3_url}/out"
    run("convert", source, f"{s3_url}/back", "--format", "parquet")
    back = dataset(f"{s3_url}/back")
    assert [record.steps for record in back.records] == [9, 9]
    for episode in back:
        np.testing.assert_array_equal(episode["reward"], make_episode()["reward"])


def test_compact_and_prune(run, s3, s3_url, dataset):
    write(s3, s3_url)
    reader = dataset(s3_url)
    run("compact", s3_url)
    assert len(s3.keys(s3_url)) == 1
    assert marks(reader) == list(range(6))  # It finds its episodes in their new shard.
    run("prune", s3_url, "--keep-steps", 18, "--yes")
    assert marks(dataset(s3_url)) == [4, 5]


def test_verify_sees_damage_behind_the_disk_cache_and_quarantines_it(run, s3, s3_url, dataset):
    write(s3, s3_url, "hdf5", count=2)
    cache = ("--storage-option", "disk_cache=cache")
    run("verify", s3_url, *cache)
    key = s3.keys(s3_url)[0]
    data = bytearray(s3.get(f"{s3_url}/{key}"))
    data[len(data) // 2] ^= 1
    s3.put(f"{s3_url}/{key}", bytes(data))
    assert key in run("verify", s3_url, *cache, status=1)
    run("verify", s3_url, "--quarantine", status=1)
    assert s3.get(f"{s3_url}/quarantine/{key}") == data
    assert key not in s3.keys(s3_url)
    run("verify", s3_url)


def test_video_and_view(run, s3, s3_url, tmp_path):
    write(s3, s3_url, count=1)
    run("video", s3_url, "--out", "episode.gif")
    assert (tmp_path / "episode.gif").read_bytes().startswith(b"GIF")
    run("video", s3_url, "--out", f"{s3_url}/episode.gif", status=1)
    data = collector.Dataset(with_keys(s3_url), storage_options=s3.options)
    with Viewer(data, 0) as viewer:
        threading.Thread(target=viewer.serve_forever, daemon=True).start()
        episode = f"id={data.records[0].id}"
        try:
            for page in ("episodes", "episode", "frames"):
                query = f"{episode}&column=image&token={viewer.token}"
                with urllib.request.urlopen(f"{viewer.origin}/api/{page}?{query}") as reply:
                    assert_clean(reply.read().decode("latin-1"))
        finally:
            viewer.shutdown()


class Pair:
    """Two agents in PettingZoo's parallel API, for one step."""

    possible_agents = agents = ("a", "b")

    def observation_space(self, agent):
        return spaces.Discrete(3)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        return dict.fromkeys("ab", 0), {"a": {}, "b": {}}

    def step(self, actions):
        return *(dict.fromkeys("ab", value) for value in (1, 1.0, True, False)), {"a": {}, "b": {}}

    def close(self):
        pass


def test_recorders_and_their_reprs(run, s3, s3_url, dataset):
    options = {"storage_options": {"endpoint_url": s3.options["endpoint_url"]}}
    url = with_keys(s3_url)
    with collector.CollectDataset(gymnasium.make("CartPole-v1"), f"{url}/one", **options) as env:
        env.reset(seed=0)
        while not env.step(0)[2]:
            pass
        shown = [env, env.spec, env.spec.to_json()]
    envs = gymnasium.vector.SyncVectorEnv([Counter] * 2)
    envs = collector.CollectVectorDataset(envs, f"{url}/vector", "parquet", **options)
    envs.reset(seed=0)
    for _ in range(3):
        envs.step(np.array([1, 1]))
    envs.close()
    game = collector.CollectParallelDataset(Pair(), f"{url}/game", **options)
    game.reset()
    game.step({"a": 1, "b": 2})
    game.close()
    recorder = collector.CollectDataset(Counter(), f"{url}/copy", **options)
    with pickle.loads(pickle.dumps(recorder)) as copy:
        play(copy)
    counts = [len(dataset(f"{s3_url}/{n}")) for n in ("one", "vector", "game/a", "game/b", "copy")]
    assert counts == [1, 2, 1, 1, 1]
    data = collector.Dataset(f"{url}/one", **options)
    with collector.SequenceLoader(f"{url}/one", 2, 3, **options) as loader:
        assert next(loader)["observ"].shape == (2, 3, 4)
        shown += [loader, loader.state_dict()]
    shown += [envs, game, data, data._repr_html_(), data.schema, collector.Writer(url, **options)]
    assert_clean(repr([*shown, collector.verify(f"{url}/one", **options)]))


CALLS = {
    "Dataset": collector.Dataset,
    "Writer": collector.Writer,
    "SequenceLoader": lambda url, **options: collector.SequenceLoader(url, 1, 1, **options),
    "CollectDataset": lambda url, **options: collector.CollectDataset(Counter(), url, **options),
    "collect": lambda url, **options: collector.collect("CartPole-v1", url, episodes=1, **options),
    "convert": lambda url, **options: collector.convert(url, url + "2", format="npz", **options),
    "split": lambda url, **options: collector.split(url, url + "1", url + "2", 0.5, **options),
    "prune": lambda url, **options: collector.prune(url, keep_steps=1, **options),
    "compact": collector.compact,
    "replay": lambda url, **options: collector.replay(url, **options),
    "verify": collector.verify,
}


@pytest.mark.parametrize("name", CALLS)
def test_errors_hold_no_key(s3_url, s3_proxy, name):
    endpoint = {"endpoint_url": s3_proxy.options["endpoint_url"], "retry_seconds": 0}
    refused = {**s3_proxy.options, "secret": f"{SECRET}x", "token": TOKEN, "retry_seconds": 0}
    for url, options, fault in [
        (s3_url, refused, None),
        (f"{s3_url}/a.npz", refused, None),
        (with_keys(s3_url), endpoint, "drop"),
        (with_keys(s3_url).replace(BUCKET, "no-such-bucket"), endpoint, None),
        (with_keys(s3_url).replace(BUCKET, "bad bucket"), endpoint, None),
        (f"{s3_url}?token={TOKEN}", s3_proxy.options, None),
        (f"nosuch://{KEY}:{SECRET}@host/run", None, None),
        (s3_url, [KEY, SECRET], None),
    ]:
        s3_proxy.fault = lambda request, fault=fault: fault
        with pytest.raises(CollectorError) as caught:
            CALLS[name](url, storage_options=options)
        assert_clean(everything_in(caught.value))
        assert_clean("".join(traceback.format_exception(caught.value)))


def test_a_shard_opens_from_a_signed_http_url_that_is_never_shown(s3, s3_url):
    write(s3, s3_url, count=1)
    names = {"Bucket": BUCKET, "Key": f"{s3_url.rpartition('/')[2]}/{s3.keys(s3_url)[0]}"}
    url = s3.client.generate_presigned_url("get_object", names)
    assert KEY in url
    data = collector.Dataset(url)
    assert_same(data[0], make_episode())
    s3.client.delete_object(**names)
    with pytest.raises(CollectorError) as caught:
        data[0]
    assert_clean(repr(data) + everything_in(caught.value))


def test_a_mistyped_command_echoes_no_key(capsys):
    for words in (
        ["info", "runs", "--storage-options", f"secret={SECRET}"],
        ["compact", "runs", with_keys("s3://bucket/run")],
    ):
        with pytest.raises(SystemExit):
            main(words)
        assert_clean(capsys.readouterr().err)


def test_debug_logs_hold_no_key(s3, s3_url, caplog):
    with caplog.at_level(logging.DEBUG):
        write(s3, s3_url, count=1)
        collector.Dataset(s3_url, storage_options=s3.options)[0]
        with pytest.raises(CollectorError):
            collector.Dataset(s3_url, storage_options={**s3.options, "token": TOKEN})
    assert "Authorization" in caplog.text
    assert_clean(caplog.text)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/run", "s3://bucket/run"),
        ("https://me:p@ss@host:8443/a.npz?sig=1&b", "https://host:8443/a.npz"),
        ("https://host:8443/me@work?token", "https://host:8443/me@work"),
        ("zip://a::ftp://me:word@host/b.zip", "zip://a::ftp://host/b.zip"),
        ("s3://bucket/me@work/why?", "s3://bucket/me@work/why?"),
    ],
)
def test_urls_are_shown_without_user_and_query(url, shown):
    assert split_url(url).shown == shown


def test_foreign_text_loses_signatures_and_keys_from_the_environment(monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "from-the-environment")
    text = "from-the-environment at http://h/a?X-Amz-Signature=ab12 with Credential=AK1/s3, then"
    assert redact(text) == "*** at http://h/a with Credential=***, then"
