"""--models_dir: which model answers, when it is loaded, and when its process ends."""

import math
import select
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from ktserve.durations import parse_duration
from tests.hosting import HI, hosted, posted, until, write_model
from tests.serving import running

ROUTES = {
    "/v1/chat/completions": {"messages": HI},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI, "max_tokens": 99},
    "/api/chat": {"messages": HI, "stream": False},
    "/api/generate": {"prompt": "Hi", "stream": False},
    "/completion": {"prompt": "Hi"},
}


@pytest.fixture
def up(monkeypatch, tmp_path):
    write_model(tmp_path / "Ash", "ashen")
    write_model(tmp_path / "birch", "birchen", swapped="bi")
    with hosted(monkeypatch, models_dir=tmp_path) as server:
        yield server


def states(up):
    return {
        card["id"]: card["status"]["value"] for card in up.http.get("/v1/models").json()["data"]
    }


def test_listing_and_describing_load_nothing(up, tmp_path):
    assert states(up) == {"Ash": "unloaded", "birch": "unloaded"}
    write_model(tmp_path / "cedar")
    listed = up.http.get("/api/tags").json()["models"]
    assert [model["name"] for model in listed] == ["Ash", "birch", "cedar"]
    assert listed[2]["size"] == sum(file.stat().st_size for file in (tmp_path / "cedar").iterdir())
    shown = up.http.post("/api/show", json={"model": "birch"}).json()
    assert shown["model_info"]["tiny.context_length"] == 8192
    assert up.http.get("/props?model=Ash").json()["model_alias"] == "Ash"
    assert up.http.get("/status").json() == {"status": "idle"}
    assert up.http.get("/metrics").status_code == 200
    assert (up.loaded(), up.engines) == ([], [])


def test_each_protocol_gets_the_model_it_names_or_the_list(up):
    for name, text in (("Ash", "ashen"), ("birch", "birchen")):
        for route, body in ROUTES.items():
            reply = up.http.post(route, json=body | {"model": name})
            assert (f'"{text}"' in reply.text, reply.json()["model"]) == (True, name)
            unknown = up.http.post(route, json=body | {"model": "../Ash"})
            assert (unknown.status_code, "choose from: Ash, birch" in unknown.text) == (404, True)
    assert [engine.returncode is None for engine in up.engines] == [False, True]
    assert states(up) == {"Ash": "unloaded", "birch": "loaded"}
    assert (up.says(None), up.says("ash:latest")) == ("birchen", "ashen")
    assert up.http.get("/v1/models/oak").status_code == 404


def test_a_failed_load_leaves_the_server_up(up, tmp_path):
    assert "names no model" in up.chat(None).text
    write_model(tmp_path / "cedar", fail="the file is cut short")
    (tmp_path / "damaged.gguf").write_text("GGUF")
    (tmp_path / "birch.yaml").write_text("max_batch_size: many")
    for name, cause in (("cedar", "cut short"), ("damaged", "damaged"), ("birch", "many")):
        reply = up.chat(name)
        assert (reply.status_code, cause in reply.text) == (500, True)
        assert up.http.get("/health").status_code == 200
    assert up.http.post("/api/show", json={"model": "damaged"}).status_code == 500
    write_model(tmp_path / "cedar", "mended")
    assert up.says("cedar") == "mended"


def test_a_model_has_its_own_flags(up, tmp_path):
    (tmp_path / "birch.yaml").write_text("max_new_tokens: 3\nkeep_alive: 0")
    assert up.says("birch") == "bir"
    until(lambda: up.engines[0].returncode)
    assert up.says("Ash") == "ashen"


def test_keep_alives(up):
    def seconds_left(**fields):
        up.says("Ash", **fields)
        return until(lambda: not up.host._running) and up.host.seconds_left

    assert seconds_left() == seconds_left(keep_alive=-1) == math.inf
    assert 5000 < seconds_left(keep_alive="1h30m") <= 5400
    assert up.chat("Ash", keep_alive="soon").status_code == 400
    assert len(up.engines) == 1
    for keep_alive in ("200ms", 0):
        assert up.says("Ash", keep_alive=keep_alive) == "ashen"
        # Watching the server does not keep its model loaded.
        until(lambda: up.http.get("/status").json()["status"] == "idle")
        assert up.engines[-1].returncode
    assert up.http.post("/models/load", json={"model": "birch"}).json()["success"]
    assert up.http.post("/models/unload", json={"model": "Ash"}).json()["success"]
    assert up.loaded() == ["birch"]
    assert up.http.post("/models/unload", json={"model": "birch"}).json()["success"]
    assert up.engines[-1].returncode


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("5m0s", 300), ("1.5h", 5400), ("-1m", math.inf), ("-0s", 0)]
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds
    with pytest.raises(ValueError, match="give seconds"):
        parse_duration(f"{text} or so")


def test_models_take_turns_and_each_turn_serves_all_who_wait(up, tmp_path):
    write_model(tmp_path / "Ash", "a", repeat=True)
    short = {"options": {"num_predict": 2}}
    with ThreadPoolExecutor(6) as pool:
        with up.http.stream("POST", "/api/chat", json={"model": "Ash", "messages": HI}) as stream:
            lines = stream.iter_lines()
            next(lines)
            replies = []
            for name in ["birch", "Ash"] * 3:
                replies.append(pool.submit(up.says, name, **short))
                until(lambda: len(up.host._waiting) == len(replies))
            # The open stream is not cut short for them.
            assert all('"content":"a"' in next(lines) for _ in range(5))
            assert len(up.engines) == 1
        assert [reply.result() for reply in replies] == ["bi", "aa"] * 3
    assert len(up.engines) == 3


def test_a_client_that_stops_waiting_holds_up_nobody(up, tmp_path):
    write_model(tmp_path / "Ash", gate=tmp_path / "never")
    with posted(up, "/api/chat", {"model": "Ash"}) as connection:
        until(lambda: up.http.get("/status").json().get("phase") == "loading weights")
        assert not select.select([connection], [], [], 0)[0]
    until(lambda: not up.host._waiting)
    assert (states(up)["Ash"], up.http.get("/health").status_code) == ("loading", 200)
    assert up.says("birch") == "birchen"


def test_one_model_takes_any_name_and_is_unloaded_only_when_told(monkeypatch, tmp_path):
    with hosted(monkeypatch, model_path=write_model(tmp_path / "oak")) as up:
        for name in ("gpt-4", None, 7):
            assert up.says(name, keep_alive=0) == "Hello"
        assert (up.loaded(), len(up.engines)) == (["oak"], 1)
        assert up.chat("any", messages=[], keep_alive="0s").json()["done_reason"] == "unload"
        assert (up.loaded(), up.http.get("/health").status_code) == ([], 200)
        assert up.engines[0].returncode
        assert (up.says("any"), up.loaded()) == ("Hello", ["oak"])


def test_real_engines_end_when_unloaded_and_keep_their_prefixes(tiny_gguf, tmp_path):
    (tmp_path / "tiny.gguf").symlink_to(tiny_gguf.flags["gguf_path"])
    with running("--models_dir", tmp_path, "--prefix_cache_dir", tmp_path / "prefixes") as server:
        body = {"model": "tiny", "prompt": [5] * 900, "n_predict": 4, "temperature": 0}
        replies = []
        for _ in range(2):
            sent = httpx.post(
                f"{server.url}/completion", json=body | {"keep_alive": 0}, timeout=500
            )
            replies.append(sent.json())
            until(lambda: not psutil.Process(server.process.pid).children())
        assert [reply["tokens_cached"] for reply in replies] == [0, 896]
        assert "Traceback" not in server.log()
