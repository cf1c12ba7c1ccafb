import http.client
import io
import json
import re
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from toys import Counter, make_episode

import collector
from collector.dataset import index_view as reading
from collector.view import server, table


def get(viewer, path, headers=None, method="GET", body=None, **query):
    connection = http.client.HTTPConnection(*viewer.server_address, timeout=60)
    try:
        target = f"{path}?{urlencode(query)}" if query else path
        headers = {"Authorization": f"Bearer {viewer.token}"} | (headers or {})
        connection.request(method, target, body, {k: v for k, v in headers.items() if v})
        response = connection.getresponse()
        response.body = response.read()
        return response
    finally:
        connection.close()


def ask(viewer, route, **query):
    response = get(viewer, f"/api/{route}", **query)
    assert response.status == 200, response.body
    return json.loads(response.body, parse_constant=pytest.fail)


def write(path, *episodes, format="npz", **options):
    with collector.Writer(path, format, **options) as writer:
        return [writer.write(episode).id for episode in episodes]


def plain(observ, **more):
    return {
        "observ": observ,
        "action": np.zeros(len(observ)),
        "reward": np.zeros(len(observ)),
    } | more


@pytest.fixture
def viewer(tmp_path, serve):
    with collector.Writer(tmp_path) as writer:
        writer.write(make_episode() | {"say": np.array(["hi"] * 10)}, id="one")
    return serve(tmp_path)


def test_frames_are_lossless_across_parts(tmp_path, serve, format):
    episode = make_episode(rows=50)
    (id,) = write(tmp_path, episode, format=format, part_bytes=40_000)
    viewer = serve(tmp_path)
    for start, stop in [(0, 32), (32, 50)]:
        png = get(viewer, "/api/frames", id=id, column="image", start=start).body
        frames = np.asarray(Image.open(io.BytesIO(png))).reshape(-1, 32, 32, 3)
        np.testing.assert_array_equal(frames, episode["image"][start:stop])


def test_thinned_series_keeps_every_extreme_and_every_nan(tmp_path, serve, monkeypatch):
    monkeypatch.setattr(reading, "_PIECE_BYTES", 5000)  # Pieces end in the middle of points.
    observ = np.random.default_rng(0).normal(size=(10_000, 14))
    observ[5003, 13], observ[9999, 12] = np.nan, -np.inf
    (id,) = write(tmp_path, plain(observ))
    series = ask(serve(tmp_path), "series", id=id, column="observ", start=3, first=12)
    assert series["stride"] == 7 and series["broken"] == [5000 // 7, 9996 // 7]
    finite = np.where(np.isfinite(observ), observ, np.nan)[3:, 12:]
    points = [finite[row : row + 7] for row in range(0, len(finite), 7)]
    for key, reduce in [("low", np.fmin.reduce), ("high", np.fmax.reduce)]:
        np.testing.assert_array_equal(np.array(series[key], float).T, list(map(reduce, points)))


def test_values_are_exact(tmp_path, serve):
    episode = plain(np.array([2**63 + 1, 5], np.uint64), odd=np.array([np.nan, -np.inf]))
    (id,) = write(tmp_path, episode | {"say": np.array(["é", "x" * 5000])})
    viewer = serve(tmp_path)
    assert ask(viewer, "values", id=id, column="observ") == [[str(2**63 + 1)], [5]]
    assert ask(viewer, "values", id=id, column="odd") == [["nan"], ["-inf"]]
    assert ask(viewer, "values", id=id, column="say") == [["é"], ["x" * 1999 + "…"]]


def test_a_column_that_an_episode_lacks_is_not_shown_as_zeros(tmp_path, serve):
    ids = write(tmp_path, plain(np.ones(3)), plain(np.ones(3), **{"info/x": np.ones(3)}))
    viewer = serve(tmp_path)
    names = [[c["name"] for c in ask(viewer, "episode", id=id)["columns"]] for id in ids]
    assert names == [["reward", "action", "observ"], ["reward", "action", "observ", "info/x"]]


def test_a_page_is_sent_only_the_rows_that_changed(tmp_path, serve, format):
    def record(env):
        env.reset()
        env.step(1)
        env.flush(partial=True)

    with collector.CollectDataset(Counter(9), tmp_path, format) as env:
        record(env)
        viewer = serve(tmp_path)
        news = {"version": ""}

        def changes():
            for _ in range(1000):  # A look at the folder earns it a rest.
                latest = ask(viewer, "episodes", version=news["version"])
                if latest["version"] != news["version"]:
                    news.update(latest)
                    return news["count"], news["positions"], news["rows"]["steps"]

        assert changes() == (1, [0], [1]) and news["rows"]["ending"] == ["unfinished"]
        assert ask(viewer, "episodes", version=news["version"])["positions"] == []
        write(tmp_path, plain(np.arange(6), action=np.zeros(6, np.int64)), format=format)
        assert changes() == (2, [1], [5])
        env.step(2)
        env.flush(partial=True)
        assert changes() == (2, [0], [2])
        assert ask(viewer, "episodes", version="0123abcd-9")["positions"] == [0, 1]


def test_episodes_are_found_after_compaction_and_missed_after_pruning(tmp_path, serve):
    ids = [write(tmp_path, make_episode(mark=mark), format="parquet")[0] for mark in range(3)]
    viewer = serve(tmp_path)
    collector.compact(tmp_path)
    assert ask(viewer, "values", id=ids[2], column="observ")[1] == [2, 1]
    collector.prune(tmp_path, ids=[ids[0]])
    response = get(viewer, "/api/frames", id=ids[0], column="image")
    assert response.status == 404 and ids[0].encode() in response.body
    assert ask(viewer, "episodes")["rows"]["id"] == ids[1:]


def test_damage_and_a_foreign_shard_are_reported_beside_the_episodes(tmp_path, serve):
    (id,) = write(tmp_path / "data", make_episode())
    (tmp_path / "data" / "broken.npz").write_bytes(b"PK" * 99)
    with pytest.warns(collector.CollectorWarning):
        viewer = serve(tmp_path / "data")
    write(tmp_path / "other", make_episode(side=16))
    (foreign,) = (tmp_path / "other").glob("*.npz")
    foreign.rename(tmp_path / "data" / foreign.name)
    news = ask(viewer, "episodes")
    assert news["rows"]["id"] == [id]
    assert "column 'image'" in news["problems"][0] and "broken.npz" in news["problems"][1]


def test_it_listens_on_loopback_under_a_strict_policy(viewer):
    assert viewer.server_address[0] == "127.0.0.1"
    for path in ["/", "/api/episodes", "/missing"]:
        headers = get(viewer, path).headers
        policy = headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy and "*" not in policy
        assert headers["Cross-Origin-Resource-Policy"] == "same-origin"
        assert "Access-Control-Allow-Origin" not in headers
    for name, file in viewer.files.items():
        assert set(re.findall(rb"https?://[\w.]+", file.body)) <= {b"http://www.w3.org"}, name


@pytest.mark.parametrize(
    "headers, status",
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),  # A tunnel.
        ({"Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "other.test"}, 403),
        ({"Host": "localhost.other.test"}, 403),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ],
)
def test_only_its_own_origin_is_answered(viewer, headers, status):
    response = get(viewer, "/api/episodes", headers)
    assert response.status == status and (b'"one"' in response.body) == (status == 200)


def test_a_link_on_another_page_opens_it(viewer):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    assert get(viewer, "/", headers).status == 200
    assert get(viewer, "/", headers | {"Sec-Fetch-Dest": "iframe"}).status == 403


def test_no_file_can_be_named_and_nothing_changed(viewer, tmp_path):
    (shard,) = tmp_path.glob("*.npz")
    for path in [f"/{shard.name}", str(shard), "/../server.py", "/%2e%2e/server.py", "/api/"]:
        assert get(viewer, path).status == 404
    assert get(viewer, "/api/episode", id=str(shard)).status == 404
    assert get(viewer, "/api/values", id="one", column=str(shard)).status == 400
    assert {get(viewer, "/", method=method).status for method in ["POST", "DELETE"]} == {501}


@pytest.mark.parametrize(
    "route, query, word",
    [
        ("frames", {"column": "reward"}, "no picture"),
        ("series", {"column": "say"}, "text"),
        ("series", {"column": "observ", "start": 5, "stop": 5}, "stop"),
        ("series", {"column": "observ", "stop": 11}, "stop"),
        ("values", {"column": "observ", "first": 2}, "first"),
        *(("values", {"column": "say", "start": s}, "start") for s in [-1, 10, "²", "9" * 5000]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_says_what_is_wrong(viewer, route, query, word):
    response = get(viewer, f"/api/{route}", id="one", **query)
    assert response.status == 400 and word in json.loads(response.body)["error"]


def test_a_taken_port_is_an_error_only_if_it_was_asked_for(viewer, tmp_path, monkeypatch):
    data, port = collector.Dataset(tmp_path), viewer.server_address[1]
    with pytest.raises(collector.UsageError, match=f"port {port}.*--port"):
        server.Viewer(data, port)
    monkeypatch.setattr(server, "DEFAULT_PORT", port)
    with server.Viewer(data) as second:
        assert second.server_address[1] != port


def post_tag(viewer, headers=None, body=None, **asked):
    own = {"Origin": viewer.origin, "Content-Type": "application/json"}
    headers = own | (headers or {})
    body = body or json.dumps({"id": "one", "key": "bad", "value": "true"} | asked)
    return get(viewer, "/api/tag", headers, "POST", body)


def test_a_tag_is_taken_only_with_edit_and_from_its_own_page(viewer, tmp_path, serve):
    refused = post_tag(viewer)
    assert refused.status == 403 and b"--edit" in refused.body
    viewer = serve(tmp_path, edit=True)
    for headers in [
        {"Origin": None},
        {"Origin": "null"},
        {"Origin": "http://other.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Host": "other.test", "Origin": "http://other.test"},
        {"Sec-Fetch-Site": "same-site"},
        {"Content-Type": "text/plain"},
    ]:
        assert post_tag(viewer, headers).status == 403, headers
    assert get(viewer, "/api/tag", id="one", key="bad", value="true").status == 404
    assert post_tag(viewer, id="other").status == 404
    for asked in [
        {"key": ""},
        {"key": 1},
        {"value": "yes"},
        {"value": True},
        {"value": "[" * 5000},
    ]:
        assert post_tag(viewer, **asked).status == 400, asked
    assert post_tag(viewer, body="[1]").status == 400
    assert post_tag(viewer, {"Content-Length": str(2**20)}, " ").status == 400
    assert collector.Dataset(tmp_path).records[0].metadata == {}
    assert post_tag(viewer).status == 200
    assert collector.Dataset(tmp_path).records[0].metadata == {"bad": True}


def test_nothing_of_the_dataset_is_served_or_tagged_without_the_token(viewer, tmp_path, serve):
    other, viewer = viewer, serve(tmp_path, edit=True)
    for wrong in [None, "Bearer ", f"Bearer {other.token}", f"Bearer {viewer.token[:-1]}", "é"]:
        headers = {"Authorization": wrong}
        replies = [get(viewer, route, headers, id="one") for route in viewer.api.routes]
        replies += [get(viewer, "/api/episodes", headers, token=wrong), post_tag(viewer, headers)]
        assert {reply.status for reply in replies} == {401}
        assert {reply.body for reply in replies} == {replies[0].body}
        assert b"`collector view` printed" in replies[0].body
    assert collector.Dataset(tmp_path).records[0].metadata == {}
    assert get(viewer, "/api/episodes", {"Authorization": None}, token=viewer.token).status == 200


def test_no_reply_gives_the_token_away(viewer):
    replies = [post_tag(viewer, {"Authorization": None, "Origin": None})]
    for headers in [{}, {"Host": "other.test"}]:
        paths = [*viewer.files, *viewer.api.routes, "/missing"]
        replies += [get(viewer, path, {"Authorization": None} | headers) for path in paths]
    assert not [r for r in replies if viewer.token in f"{r.headers}{r.body}"]


def test_a_tag_returns_the_value_that_undoes_it(viewer, tmp_path, serve, monkeypatch):
    viewer = serve(tmp_path, edit=True)
    monkeypatch.setattr(table, "REFRESH_SECONDS", 1000)
    values = ["null", str(2**53 + 1), '{"a": [1.5]}', "null"]
    for before, value in zip(values, values[1:], strict=False):
        assert json.loads(post_tag(viewer, key="path", value=value).body)["previous"] == before
    assert ask(viewer, "episodes")["tags"] == []


def test_previews_skip_rows_and_shrink(tmp_path, serve):
    shades = np.arange(20, 240, 10, dtype=np.uint8)
    (id,) = write(tmp_path, plain(np.broadcast_to(shades[:, None, None, None], (22, 131, 141, 3))))
    jpeg = get(serve(tmp_path), "/api/preview", id=id, column="observ", start=4, step=8, shrink=2)
    frames = np.asarray(Image.open(io.BytesIO(jpeg.body))).reshape(3, 65, 70, 3)
    np.testing.assert_allclose(frames.mean((1, 2, 3)), shades[4::8], atol=1)
