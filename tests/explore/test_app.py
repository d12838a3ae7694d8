import contextlib
import json
import sys
import threading
from dataclasses import replace

import httpx
import pytest
import steering_files
import torch

import cftokens
from cftokens.base import home
from cftokens.explore import tree
from cftokens.explore.allowed_models import AllowedModels
from cftokens.explore.app import ExplorerServer
from cftokens.explore.branching import _changed_text
from cftokens.explore.choices import choice_at
from cftokens.explore.guard import MAX_REQUEST_BYTES
from cftokens.explore.server import listen, serve
from cftokens.explore.sources import Sources

PATIENCE = 60


@contextlib.contextmanager
def running(*models, traces=()):
    """The address of an explorer that runs in a thread."""
    server = ExplorerServer(AllowedModels(list(models), {"device": "cpu"}), Sources(traces))
    with listen(0) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/?token={server.token}"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextlib.contextmanager
def holding():
    """Inside, a new tree keeps repeating an empty piece after its first text, until it is cancelled."""
    generate, released = cftokens.generate, threading.Event()

    def held(*arguments, on_text, **options):
        def hold(text):
            on_text(text)
            while not released.wait(0.02):
                on_text("")

        return generate(*arguments, on_text=hold, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cftokens, "generate", held)
        try:
            yield
        finally:
            released.set()


class Client(httpx.Client):
    def __init__(self, address, model):
        super().__init__(
            base_url=address.partition("?")[0], params=httpx.URL(address).params, timeout=PATIENCE, trust_env=False
        )
        self.root = {"prompt": "Tell me a story.", "model": model, "max_new_tokens": 12}

    @contextlib.contextmanager
    def events(self, **order):
        with self.stream("POST", "/api/branches", json=order if "parent" in order else self.root | order) as response:
            yield map(json.loads, response.iter_lines())

    def outcome(self, **order):
        with self.events(**order) as events:
            return list(events)[-1]

    def grow(self, **order):
        return self.outcome(**order)["branch"]

    def parents(self):
        return {branch["id"]: branch["parent"] for branch in self.get("/api/branches").json()["branches"]}


@pytest.fixture
def client(folders):
    with running(folders["a"], folders["c"]) as address, Client(address, folders["a"]) as client:
        yield client


def until(kind, events):
    return next(event for event in events if event["type"] == kind)


def test_a_streamed_root_is_the_trace_that_generate_makes(client, model):
    with client.events() as events:
        *earlier, done = events
    expected = cftokens.generate("Tell me a story.", model, max_new_tokens=12)
    assert "".join(event.get("text", "") for event in earlier) == expected.text
    assert cftokens.Trace.load("last").token_ids == expected.token_ids
    assert client.get(f"/api/branches/{done['branch']}/trace").content == home.newest().read_bytes()


@pytest.mark.parametrize("change", [{}, {"temperature": 2.0}, {"coupling": "clock"}, {"seed": 7}, {"prompt": "Hi"}])
def test_a_branch_is_the_counterfactual_of_its_parent(client, change):
    root = client.grow()
    branch = client.grow(parent=root, **change)
    assert tree.trace(branch).token_ids == cftokens.counterfactual(tree.trace(root), **change).counterfactual.token_ids
    assert client.get(f"/api/branches/{branch}").json()["shown"] == [root, branch]


def test_a_named_model_can_be_quantized(client, folders):
    branch = client.grow(parent=client.grow(), model=folders["a"], quantization="4bit")
    assert tree.trace(branch).model.quantization == "4bit"


def test_a_branch_keeps_its_parents_steering(client, folders):
    file = steering_files.save("calm.safetensors", {0: torch.ones(64)})
    path = home.new_path()
    cftokens.generate("Hi", folders["a"], steer=file, max_new_tokens=4).save(path)
    assert client.get(f"/api/branches/{path.stem}").json()["settings"]["model"] == folders["a"]
    same = tree.trace(client.grow(parent=path.stem))
    quantized = tree.trace(client.grow(parent=path.stem, quantization="8bit"))
    assert same.model == tree.trace(path.stem).model
    assert (quantized.model.quantization, quantized.model.steering) == ("8bit", same.model.steering)


@pytest.mark.parametrize("name", ["a", "c"])
def test_every_offered_rival_is_forced_as_that_text(client, folders, name):
    root = client.grow(model=folders[name], max_new_tokens=40)
    trace, table = tree.trace(root), cftokens.load(folders[name], device="cpu").table
    choices = [choice_at(trace, tree.branch(root), number) for number in range(len(trace.steps))]
    rivals = [pair for choice in choices for pair in choice.rivals]
    offered = [rival for rival, text in rivals if text is not None]
    assert 0 < len(offered) < len(rivals)
    assert all(table.pieces[rival.token_id] == rival.text.encode() for rival in offered)

    for choice in choices[:3]:
        new = next(text for _, text in choice.rivals if text)
        branch = client.grow(parent=root, edit={"at": choice.at, "old": choice.old, "new": new})
        assert tree.trace(branch).text.startswith(trace.text[: choice.at] + new)


def test_the_tree_survives_a_restart_and_lost_files(folders):
    with running(folders["a"]) as address, Client(address, folders["a"]) as client:
        root, damaged = client.grow(), client.grow()
        branch = client.grow(parent=root, seed=1)
    (home.folder().with_name("branches") / f"{damaged}.json").write_text("[]")
    with running(folders["a"]) as address, Client(address, folders["a"]) as client:
        assert client.parents() == {root: None, branch: root}
        tree.trace_path(root).unlink()
        assert client.get(f"/api/branches/{branch}").json()["shown"] == [branch]
        assert client.get(f"/api/branches/{root}").status_code == 404


def test_a_cancelled_generation_keeps_its_text(client):
    with holding(), client.events() as events:
        job, first = next(events)["job"], until("text", events)["text"]
        client.delete(f"/api/jobs/{job}")
        trace = tree.trace(until("done", events)["branch"])
    assert trace.finish_reason == "interrupted" and trace.text.startswith(first)


def test_a_second_client_waits_and_can_give_up_alone(client):
    with contextlib.ExitStack() as streams:
        with holding():
            first = streams.enter_context(client.events())
            until("text", first)
            second, third = (streams.enter_context(client.events(seed=seed)) for seed in (1, 2))
            waiting = next(second)
            assert waiting["type"] == next(third)["type"] == "waiting"
            client.delete(f"/api/jobs/{waiting['job']}")
            assert list(second) == [{"type": "cancelled"}]
        traces = [tree.trace(until("done", events)["branch"]) for events in (first, third)]
    assert [trace.seed for trace in traces] == [42, 2]
    assert "interrupted" not in [trace.finish_reason for trace in traces]


def test_a_client_that_leaves_frees_the_engine(client):
    root = client.grow()
    with holding():
        with client.events() as events:
            until("text", events)
        assert client.outcome(parent=root)["type"] == "done"


def test_stopping_the_server_keeps_the_text_so_far(folders):
    with holding(), contextlib.ExitStack() as streams:
        with running(folders["a"]) as address:
            events = streams.enter_context(streams.enter_context(Client(address, folders["a"])).events())
            until("text", events)
        assert cftokens.Trace.load("last").finish_reason == "interrupted"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "localhost.example.test"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_other_sites_are_refused(client, headers):
    assert client.get("/api/branches", headers=headers).status_code == 403
    assert client.post("/api/branches", json=client.root, headers=headers).status_code == 403
    assert client.parents() == {}


def test_requests_are_limited_in_size(client):
    assert client.post("/api/branches", json={"prompt": "a" * MAX_REQUEST_BYTES}).status_code == 413
    assert client.post("/api/branches", content=iter([b"{}"])).status_code == 411


def test_bad_requests_are_explained(client):
    for order in ({"draft": "gpt2"}, {"trust_remote_code": True}, {"seed": "many"}):
        response = client.post("/api/branches", json=client.root | order)
        assert response.status_code == 400 and next(iter(order)) in response.json()["message"]
    assert "“Temperature” must be" in client.outcome(temperature=-1)["message"]
    assert "no such branch" in client.outcome(parent="../runs")["message"]
    assert "no token 99" in client.get(f"/api/branches/{client.grow()}/steps/99").json()["message"]
    assert client.get("/static/app.py").status_code == 404


def test_only_named_models_are_loaded(client, folders):
    assert "not among the explorer's models" in client.outcome(model=folders["b"])["message"]
    assert "no quantization" in client.outcome(quantization="fp16")["message"]


def test_a_stored_trace_cannot_bring_in_another_model(client, folders):
    root = client.grow()
    ours, foreign = tree.trace(root), cftokens.observe("Hi", "Once", folders["b"])
    for trace in (
        replace(ours, model=replace(foreign.model, label=folders["a"])),
        replace(ours, origin=foreign),
        replace(ours, draft=foreign.model),
        replace(ours, settings=ours.settings.changed({"draft": folders["b"]})),
    ):
        trace.save(tree.trace_path(root))
        assert "the explorer" in client.outcome(parent=root, model=folders["a"])["message"]


def test_serve_prints_its_loopback_address(folders, monkeypatch, capsys):
    bound = []
    monkeypatch.setattr(ExplorerServer, "run", lambda _, sockets: bound.extend(sockets[0].getsockname()))
    serve([folders["a"]], 0)
    assert bound[0] == "127.0.0.1" and f"http://127.0.0.1:{bound[1]}/?token=" in capsys.readouterr().err


def test_serve_explains_why_it_cannot_start(folders, monkeypatch):
    with listen(0) as taken, pytest.raises(cftokens.Error, match=r"in use\. Choose another `port`"):
        serve([folders["a"]], taken.getsockname()[1])
    with pytest.raises(cftokens.InputError, match="`port` must be"):
        serve([folders["a"]], 70000)
    with pytest.raises(cftokens.InputError, match="no model folder"):
        serve(["./missing"], 0)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(cftokens.Error, match=r'pip install "\.\[explore\]"'):
        serve([folders["a"]], 0)


def test_the_page_opens_only_stored_or_named_files_and_imports_no_scorer(client, model):
    cftokens.run(["Hi"], model, output="r.jsonl", max_new_tokens=2)
    cftokens.generate("Hi", model, max_new_tokens=2).save("t.json")
    assert [client.post("/api/traces", params={"name": name}).status_code for name in ("t.json", "r.jsonl#0")] == [
        404
    ] * 2
    answer = client.post(f"/api/branches/{client.grow()}/explanation", json={"scorer": "os:getcwd"})
    assert "has these scorers" in answer.text


def test_only_the_printed_address_reaches_the_traces(folders):
    with running(folders["a"]) as address, Client(address, folders["a"]) as client:
        root = client.grow()
        for query in ("", "?token=", "?token=é"):
            with Client(address.partition("?")[0] + query, folders["a"]) as stranger:
                assert stranger.get("/api/traces").status_code == 403
                assert stranger.delete(f"/api/branches/{root}").status_code == 403
        assert client.get("/api/traces").json()["traces"]


def test_an_edited_prompt_keeps_each_lines_own_end():
    assert _changed_text("a\nB\nc\nnew\nd", "a\r\nb\nc\r\nd") == "a\r\nB\nc\r\nnew\r\nd"


def test_which_rivals_are_no_text_is_worked_out_once_the_model_is_there(folders):
    path = home.new_path()
    cftokens.generate("Hi", folders["a"], max_new_tokens=30).save(path)
    for name in "ca":
        Sources().open(path.stem, AllowedModels([folders[name]], {}))
        assert bool(tree.branch(path.stem).not_text) == (name == "a")
