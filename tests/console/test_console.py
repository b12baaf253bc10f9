"""The console, as a person uses it in Chromium. It is one file, so that one worker starts one server for it."""

import base64
import io
import json
import re
import time
from urllib.parse import quote, urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import graphs, kinds
from tests.support.admin import bearer, complete, new_key, ok, put, rows
from tests.support.checkpoints import RECITAL
from tests.support.destinations import Hook, declare, remove_routes
from tests.support.media import bursts, recorded, saved, speckles
from tests.support.servers import KEY, named, serving, until

HOSTILE = "<img src=x onerror=alert(1)>/a#b?c=\"d\"&'e' %2F"
PAGES = ["Overview", "Traces", "Playground", "Models", "Nodes", "Keys", "Usage", "Bridge", "Status"]


@pytest.fixture(scope="module")
def server(every_kind, reciter, tagger, vit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("graphs")
    own = {"acme/affine": graphs.saved(folder, graphs.AFFINE), "counter": graphs.saved(folder, graphs.COUNTER)}
    sources = {
        name: every_kind[name] for name in ("embed", "rerank", "speech", "voice", "see", "arm", "classify", "depth")
    }
    with serving(
        *named(sources | own | {"chat": reciter, "entities": tagger, "things": vit}), "--node", "dock-1"
    ) as server:
        yield server


def sign_in(page, key=KEY, at="overview", **query):
    page.goto(f"/console#/{at}?{urlencode(query)}")
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation")).to_be_visible()


def visit(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(title)


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def control(within, name):
    return within.get_by_label(name, exact=True).and_(within.locator("input, select, textarea"))


def row(page, text):
    return page.locator("tbody tr").filter(has_text=text)


def fact(page, name):
    return page.locator(".facts div").filter(has=page.get_by_text(name, exact=True)).locator("dd")


def figure(page, name):
    return page.get_by_role("group", name=name, exact=True).locator("strong")


def key_of(http, tenant, **terms):
    return ok(new_key(http, tenant, **terms))["key"]


def upload(page, name, file, mime="image/png"):
    control(page, name).set_input_files({"name": "upload", "mimeType": mime, "buffer": file})


def answer_of(page, verb, route):
    """The JSON that the page sent, and what it got."""
    with page.expect_response(f"**{route}") as awaited:
        press(page, verb)
    expect(page.locator(".receipt .badge")).to_have_text("Answered")
    return awaited.value.request.post_data_json, awaited.value.json()


def test_signing_in_by_keyboard_keeps_the_key_in_this_tab_alone(page):
    page.goto("/console")
    expect(page.get_by_label("API key")).to_be_focused()
    for typed, reason in (("sk-wrong", "The key is wrong"), ("sk-漢", "only ASCII")):
        page.keyboard.insert_text(typed)
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(reason)
    page.keyboard.insert_text(KEY)
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(PAGES)

    page.reload()
    expect(page.get_by_role("heading", level=1)).to_have_text("Overview")
    for key in ("Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.get_by_role("heading", level=1)).to_have_text("Traces")
    expect(page.get_by_role("main")).to_be_focused()
    stored = "[Object.values(sessionStorage), localStorage.length, document.cookie]"
    assert page.evaluate(stored) == [[KEY], 0, ""]
    press(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate(stored) == [[], 0, ""]


def test_a_chat_is_streamed_and_goes_on_and_the_browser_keeps_none_of_it(page):
    sign_in(page, at="playground", model="chat")
    control(page, "Temperature").fill("0")
    for turns, said in enumerate([HOSTILE, "a secret"], 1):
        control(page, "Message").fill(said)
        with page.expect_request("**/v1/chat/completions") as sent:
            page.keyboard.press("Enter")
        expect(page.locator(".turn.assistant")).to_have_text([RECITAL] * turns)
        expect(page.locator(".receipt .badge")).to_have_text("Answered")
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == [HOSTILE, RECITAL, "a secret"]
    expect(page.locator(".turn.user")).to_have_text([HOSTILE, "a secret"])
    expect(fact(page, "First token")).to_have_text(re.compile(r"[\d.]+ m?s"))
    assert "secret" not in page.evaluate("JSON.stringify([sessionStorage, localStorage, location.href])")

    control(page, "Model").select_option("see")
    upload(page, "Image", saved(speckles()))
    control(page, "Message").fill("What is this?")
    control(page, "Most tokens").fill("2")
    with page.expect_request("**/v1/chat/completions") as sent:
        press(page, "Send")
    expect(page.locator(".receipt .badge")).to_have_text("Answered")
    assert [part["type"] for part in sent.value.post_data_json["messages"][0]["content"]] == ["image_url", "text"]


def test_a_refusal_says_what_was_needed_and_leads_to_its_trace(page, http):
    sign_in(page, key_of(http, "hasty"), at="playground", model="chat")
    control(page, "Budget (ms)").fill("0.01")
    control(page, "Message").fill("Quick!")
    press(page, "Send")
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"Refused.*Predicted need: [\d.]+ m?s"))
    expect(control(page, "Message")).to_have_value("Quick!")
    page.get_by_role("link", name="Open its trace").click()
    expect(fact(page, "Error")).to_have_text("budget_unmeetable")
    expect(page.get_by_role("group", name="Budget")).to_contain_text("0.01 ms")


def test_a_missed_budget_is_found_among_the_traces(page):
    sign_in(page, at="playground", model="counter")
    control(page, "Budget (ms)").fill("2000")
    control(page, "turns").fill(str(2**62 + 1))
    with page.expect_response("**/infer") as missed:
        press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Missed its budget")
    assert missed.value.request.post_data_json["inputs"][0]["data"] == [2**62 + 1]

    visit(page, "Traces")
    control(page, "Outcome").select_option("missed")
    control(page, "Model").select_option("counter")
    page.reload()
    expect(control(page, "Model")).to_have_value("counter")
    expect(page.locator("tbody a")).to_have_text([id := missed.value.headers["x-request-id"]])
    page.get_by_role("link", name=id).click()
    expect(page.get_by_role("region", name="Timeline")).to_contain_text("accepted, and not finished in time")
    budget = page.get_by_role("group", name="Budget")
    bar, deadline = (budget.locator(name).bounding_box() for name in (".span", ".deadline"))
    assert bar["x"] + bar["width"] == pytest.approx(deadline["x"], abs=1)


def test_traces_come_a_page_at_a_time(page, server, http):
    key = key_of(http, "many")
    reports = [{"id": f"r{n}", "time": time.time() - 7200 + n} for n in range(30)]
    ok(http.post("/v1/traces/fallbacks", json={"data": reports}, headers=bearer(key)))
    sign_in(page, key, at="traces")
    expect(page.locator("tbody a")).to_have_text([f"r{n}" for n in range(29, 4, -1)])
    page.get_by_role("link", name="Older").click()
    expect(page.locator("tbody a")).to_have_text([f"r{n}" for n in range(4, -1, -1)])
    control(page, "Time").select_option("1h")
    expect(page.get_by_role("heading", name="No trace matches")).to_be_visible()
    page.goto("/console#/traces?since=soon")
    expect(page.get_by_role("alert")).to_contain_text("'soon' is not a time")
    page.goto("/console#/trace?id=nothing")
    expect(page.get_by_role("heading", name="No trace has this id")).to_be_visible()


def test_the_overview_counts_what_became_of_the_budgets(page, server, http):
    headers = bearer(key_of(http, "counted"))
    for n, budget_ms in enumerate([600_000, 600_000, 600_000, 0.01, None]):
        complete(http, "chat", headers | {"x-request-id": str(n)}, budget_ms=budget_ms)
    ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": "3"}]}, headers=headers))
    until(lambda: all(trace["outcome"] != "unreachable" for trace in server.traces(5, tenant="counted")))
    sign_in(page, tenant="counted")
    figures = {"Requests": "5", "On time": "75%", "Refused": "1", "Missed or late": "0", "Fell back": "1"}
    for name, expected in figures.items():
        expect(figure(page, name)).to_have_text(expected)
    read = "bars => bars.map(bar => [bar.classList[1], bar.height.baseVal.value])"
    bars = until(lambda: page.locator("rect.bar").evaluate_all(read))
    good, warn, quiet = (sum(height for tone, height in bars if tone == each) for each in ("good", "warn", "quiet"))
    assert [good / warn, quiet / warn] == pytest.approx([3, 1], rel=0.01)
    page.get_by_role("group", name="Outcomes").press("End")
    expect(page.locator(".tip")).to_contain_text("On time")

    for by, name in (("Node", "dock-1"), ("Tenant", "counted"), ("Model", "chat")):
        press(page, by)
        expect(page.locator("tbody td:first-child")).to_have_text([name])
        expect(page.get_by_role("button", name=by, exact=True)).to_be_focused()
    row(page, "chat").get_by_role("link", name="1", exact=True).click()
    expect(row(page, "counted")).to_have_text([re.compile("Refused.*Fell back")])


def test_a_key_is_made_changed_and_revoked(page, http):
    sign_in(page, at="keys")
    press(page, "Make a key")
    dialog = page.get_by_role("dialog")
    control(page, "Name").fill(name := f"key {HOSTILE}")
    dialog.get_by_label("Tenant").fill("robots")
    dialog.get_by_text("Limits").click()
    control(page, "Models").fill("chat, embed")
    control(page, "Networks").fill("the plant")
    press(dialog, "Make the key")
    expect(dialog.get_by_role("alert")).to_contain_text("networks")
    expect(control(page, "Networks")).to_be_focused()
    control(page, "Networks").fill("")
    press(dialog, "Make the key")
    headers = bearer(secret := control(page, "Key").input_value())
    press(dialog, "Done")
    expect(dialog).to_have_count(0)
    assert secret not in page.content()
    ok(complete(http, "chat", headers))

    press(page, f"Edit {name}")
    control(page, "Requests a minute").fill("600")
    press(dialog, "Save")
    expect(row(page, name)).to_contain_text("600 requests a minute")
    assert ok(http.get("/v1/key", headers=headers))["models"] == ["chat", "embed"]

    press(page, f"Revoke {name}")
    press(dialog, "Revoke")
    expect(row(page, name)).to_contain_text("Revoked")
    assert complete(http, "chat", headers).status_code == 401


def test_a_key_that_is_revoked_meanwhile_returns_to_sign_in(page, http):
    key = ok(new_key(http, "leaver"))
    sign_in(page, key["key"], at="playground")
    expect(control(page, "Message")).to_be_visible()
    ok(http.delete(f"/v1/admin/keys/{key['id']}"))
    expect(page.get_by_role("alert")).to_contain_text("The key has been revoked")
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_a_model_is_added_swapped_and_removed(page, http, tiny, reciter):
    def version():
        return rows(http.get("/v1/admin/models"))[name]["version"]

    sign_in(page, at="models")
    dialog, name = page.get_by_role("dialog"), f"new {HOSTILE}"
    press(page, "Add a model")
    control(page, "Name").fill("chat")
    control(page, "Source").fill(str(tiny))
    press(dialog, "Add")
    expect(dialog.get_by_role("alert")).to_contain_text("has this name already")
    control(page, "Name").fill(name)
    press(dialog, "Add")
    expect(row(page, name)).to_contain_text(re.compile("Resident.*dock-1"))
    old = version()

    press(page, f"Swap {name}")
    control(page, "Source").fill(str(tiny / "nothing"))
    press(dialog, "Swap")
    expect(dialog.get_by_role("alert")).to_contain_text("nothing")
    control(page, "Source").fill("https://huggingface.co/datasets/a/b")
    expect(control(page, "Upstream's model")).to_be_hidden()
    press(dialog, "Swap")
    expect(dialog.get_by_role("alert")).to_contain_text("is not a model's page")
    control(page, "Source").fill(str(reciter))
    press(dialog, "Swap")
    expect(dialog).to_have_count(0)
    assert version() != old
    expect(row(page, name)).to_contain_text(version()[:8])
    assert ok(complete(http, name, prompt=">", max_tokens=2))["choices"][0]["text"] == RECITAL[:2]

    press(page, f"Remove {name}")
    press(dialog, "Remove")
    expect(row(page, name)).to_have_count(0)
    assert name not in rows(http.get("/v1/admin/models"))


def test_hostile_names_stay_text_on_every_page_and_in_every_link(page, server, http, tiny):
    tenant, model, id = (f"{what} {HOSTILE}" for what in ("tenant", "model", "id"))
    headers = bearer(key_of(http, tenant, name=HOSTILE)) | {"x-request-id": id}
    ok(put(http, quote(model, safe=""), tiny, tenant=tenant))
    ok(complete(http, model, headers))
    ok(http.post("/v1/traces/fallbacks", json={"data": [{"id": id, "reason": HOSTILE}]}, headers=headers))
    sign_in(page)
    for title in ("Overview", "Traces", "Playground", "Models", "Nodes", "Keys", "Usage"):
        visit(page, title)
        expect(page.get_by_role("main")).to_contain_text(tenant if title == "Keys" else model)
        assert not page.locator("main img").count()
    control(page, "Tenant").select_option(tenant)
    expect(page.locator("tbody tr")).to_have_count(1)

    visit(page, "Overview")
    page.get_by_role("link", name=model).click()
    page.get_by_role("link", name=id).click()
    page.reload()
    for name, value in (("Tenant", tenant), ("Model", model), ("Reason for the fallback", HOSTILE)):
        expect(fact(page, name)).to_have_text(value)


def test_a_tenants_key_sees_only_its_own(page, server, http, tiny):
    ours, theirs = key_of(http, "ours"), key_of(http, "rival", name="rival's key")
    ok(put(http, "rival-model", tiny, tenant="rival"))
    ok(complete(http, "chat", bearer(ours) | {"x-request-id": "our-request"}))
    ok(complete(http, "rival-model", bearer(theirs) | {"x-request-id": "rival-request"}))
    until(lambda: ok(http.get("/v1/usage", headers=bearer(theirs)))["data"])
    server.traces(1, tenant="rival")
    sign_in(page, ours)
    expect(figure(page, "Requests")).to_have_text("1")
    links = page.get_by_role("navigation").get_by_role("link")
    expect(links).to_have_text([title for title in PAGES if title not in ("Nodes", "Bridge")])
    own = {"Traces": "our-request", "Playground": "embed", "Models": "embed", "Keys": "ours", "Usage": "chat"}
    for title, text in (own | {"Overview": "chat"}).items():
        visit(page, title)
        expect(page.get_by_role("main")).to_contain_text(text)
        assert "rival" not in page.content()
        expect(page.get_by_role("button", name=re.compile("Add|Swap|Make|Revoke"))).to_have_count(0)
    visit(page, "Usage")
    with page.expect_download() as csv:
        press(page, "Download CSV")
    assert [line.split(",")[:2] for line in csv.value.path().read_text().splitlines()[1:]] == [["chat", "1"]]
    for place, words in {
        "trace?id=rival-request": "No trace has this id",
        "traces?tenant=rival": "sees only its own tenant",
        "playground?model=rival-model": "This key has no model named",
        "nodes": "This key cannot open this page",
    }.items():
        page.goto(f"/console#/{place}")
        expect(page.get_by_role("main")).to_contain_text(words)

    press(page, "Sign out")
    sign_in(page, key_of(http, "ops", role="monitor"), at="traces")
    expect(links).to_have_text(["Overview", "Traces", "Keys", "Usage", "Status"])
    expect(row(page, "rival-request")).to_be_visible()


def test_a_grids_nodes_can_be_drained_and_a_lost_one_removed(page, http):
    """The rows are given, since a Grid takes long to start. The changes reach the server, which stands alone."""
    here = rows(http.get("/v1/admin/nodes"))["dock-1"] | {"url": "http://dock-1:8000"}
    lost = here | {"name": "dock-2", "url": "http://dock-2:8000", "state": "lost", "healthy": False, "error": HOSTILE}
    page.route("**/v1/admin/nodes", lambda route: route.fulfill(json={"data": [here, lost]}))
    sign_in(page, at="nodes")
    expect(row(page, "dock-2")).to_contain_text(f"Lost{HOSTILE}")
    expect(row(page, "dock-1").get_by_role("button")).to_have_text(["Drain"])
    for verb, name, sent in (("Drain", "dock-1", ("PATCH", {"drained": True})), ("Remove", "dock-2", ("DELETE", None))):
        press(page, f"{verb} {name}")
        with page.expect_request(f"**/v1/admin/nodes/{name}") as change:
            press(page.get_by_role("dialog"), verb)
        assert (change.value.method, change.value.post_data_json) == sent
        expect(page.get_by_role("alert")).to_contain_text("stands alone")
        page.keyboard.press("Escape")
        expect(page.get_by_role("button", name=f"{verb} {name}")).to_be_focused()


def test_a_server_that_is_gone_shows_as_such_until_it_is_back(page):
    sign_in(page, at="nodes")
    expect(row(page, "dock-1")).to_contain_text("Ready")
    page.context.set_offline(True)
    expect(page.locator(".banner")).to_contain_text("The server cannot be reached")
    expect(row(page, "dock-1")).to_be_visible()
    visit(page, "Models")
    expect(page.get_by_role("main").get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(row(page, "acme/affine")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_texts_and_tensors_are_shown_as_the_server_answered(page):
    sign_in(page, at="playground", model="embed")
    control(page, "Texts").fill(f"one\n\n{HOSTILE}")
    _, reply = answer_of(page, "Embed", "/v1/embeddings")
    a, b = (np.array(each["embedding"]) for each in reply["data"])
    shown = row(page, HOSTILE).locator(".meter").inner_text().replace("−", "-")
    assert float(shown) == pytest.approx(a @ b / np.linalg.norm(a) / np.linalg.norm(b), abs=1e-3)

    control(page, "Model").select_option("rerank")
    control(page, "Query").fill("which")
    control(page, "Documents").fill("\n".join(documents := ["first", "second one", "the third"]))
    _, reply = answer_of(page, "Rank", "/v1/rerank")
    expect(page.locator("tbody td:first-child")).to_have_text([documents[x["index"]] for x in reply["results"]])

    control(page, "Model").select_option("acme/affine")
    for typed, reason in (("[1, 2", "is not JSON"), ("[[1, 2]]", "FP32")):
        control(page, "x").fill(typed)
        press(page, "Run")
        expect(page.get_by_role("alert")).to_contain_text(reason)
    control(page, "x").fill("[[1, 1, 1], [2, 2, 2]]")
    press(page, "Run")
    expect(page.locator(".output pre")).to_have_text(["1, 2, 3, 2, 4, 6", "6, 12"])


def test_a_recording_and_an_observation_are_answered(page):
    sign_in(page, at="playground", model="speech")
    upload(page, "Recording", b"no sound", "audio/wav")
    press(page, "Transcribe")
    expect(page.get_by_role("alert")).to_contain_text("No answer")
    upload(page, "Recording", recorded(bursts(1)), "audio/wav")
    with page.expect_response("**/v1/audio/transcriptions") as heard:
        press(page, "Transcribe")
    expect(fact(page, "Length")).to_have_text("0:01")
    assert (said := [segment["text"] for segment in heard.value.json()["segments"]])
    assert page.locator(".segment span").all_text_contents() == said

    control(page, "Model").select_option("arm")
    control(page, "Task").fill("pick")
    control(page, "State").fill(json.dumps(kinds.STATE))
    for camera in ("top", "wrist"):
        upload(page, f"Camera {camera}", saved(speckles()))
    sent, reply = answer_of(page, "Get actions", "/v1/act")
    assert sent["state"] == kinds.STATE
    shown = np.array(page.locator("td.number").all_text_contents(), float)
    assert shown == pytest.approx(np.ravel(reply["actions"]), abs=1e-3)


def test_a_text_is_spoken_and_played(page):
    sign_in(page, at="playground", model="voice")
    control(page, "Text").fill(HOSTILE)
    control(page, "Speed").fill("1.5")
    with page.expect_request("**/v1/audio/speech") as sent:
        press(page, "Speak")
    assert sent.value.post_data_json == {"model": "voice", "input": HOSTILE, "response_format": "wav", "speed": 1.5}
    expect(fact(page, "First sound")).to_be_visible()
    until(lambda: page.get_by_label("The speech").evaluate("audio => audio.currentTime > 0 && audio.duration < 60"))


@pytest.mark.full
def test_the_microphone_is_heard_turn_by_turn_and_a_refusal_says_why(page):
    received = []
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(json.loads(frame))))
    sign_in(page, at="playground", model="speech")
    control(page, "Source").select_option("microphone")
    control(page, "Budget (ms)").fill("0.01")
    press(page, "Transcribe")
    expect(page.locator(".receipt")).to_contain_text("Refused: the budget cannot be kept")
    control(page, "Budget (ms)").fill("")
    press(page, "Transcribe")
    expect(page.locator(".receipt")).to_contain_text("does not let this page use the microphone")

    page.context.grant_permissions(["microphone"])
    press(page, "Transcribe")
    expect(page.locator(".heard").nth(1)).to_be_attached()
    press(page, "Stop")
    expect(page.locator(".receipt .badge")).to_have_text("Answered")
    said = [event["transcript"] or "No words were heard." for event in received if event["type"].endswith("completed")]
    assert len(said) >= 2
    assert page.locator(".heard span").all_text_contents() == said
    page.locator(".heard a").first.click()
    expect(page.get_by_role("main")).to_contain_text("transcribe")


def test_labels_entities_and_depth_are_shown_as_the_server_answered(page):
    def cells(name):
        return page.locator(f"td[data-name={name}]")

    sign_in(page, at="playground", model="classify")
    control(page, "Texts").fill(f"one\n{HOSTILE}")
    _, reply = answer_of(page, "Classify", "/v1/classify")
    expect(cells("Text")).to_have_text(["one", HOSTILE])
    expect(cells("Score")).to_have_text([f"{max(each['probs']):.4f}" for each in reply["data"]])

    control(page, "Model").select_option("entities")
    control(page, "Texts").fill(HOSTILE)
    entities = answer_of(page, "Classify", "/v1/classify")[1]["data"][0]["entities"]
    assert entities
    expect(cells("Text")).to_have_text([each["text"] for each in entities])
    expect(cells("Label")).to_have_text([each["label"] for each in entities])

    control(page, "Model").select_option("things")
    control(page, "What to label").select_option("image")
    upload(page, "Image", saved(speckles()))
    _, reply = answer_of(page, "Classify", "/v1/classify")
    expect(cells("Label")).to_have_text([each["label"] for each in reply["data"][0]["top"]])

    control(page, "Model").select_option("depth")
    (image := Image.new("RGB", (200, 100), (5, 5, 5))).paste((30, 30, 30), (100, 0, 200, 50))  # both look black
    upload(page, "Image", saved(image))
    expect(page.locator(".picture")).to_be_visible()
    answer_of(page, "Estimate", "/v1/vision/depth")
    drawn = painted(page, 128)[2:-2, 2:-2]
    assert (drawn[:42, 104:].all(), drawn[54:].any(), drawn[:, :92].any()) == (True, False, False)


def open_picture(page, kind, reply):
    """Detectors and segmenters have no tiny checkpoint, so their replies are given. The image is 200 × 100, black."""
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": kind, "kind": kind}]}))
    page.route(f"**/v1/vision/{kind}", lambda route: route.fulfill(json=reply))
    sign_in(page, at="playground")
    upload(page, "Image", file := saved(Image.new("RGB", (200, 100))))
    expect(page.locator(".picture")).to_be_visible()
    return file


def painted(page, level=40):
    """Which of the image's pixels are no longer black, on the screen."""
    shot = Image.open(io.BytesIO(page.locator(".picture").screenshot())).convert("L")
    return np.asarray(shot.resize((200, 100), Image.Resampling.BOX)) > level


def test_boxes_are_drawn_where_the_objects_are(page):
    file = open_picture(page, "detect", {"objects": [{"label": "<b>cup", "score": 0.97, "box": [50, 20, 150, 80]}]})
    sent, _ = answer_of(page, "Detect", "/v1/vision/detect")
    assert base64.b64decode(sent["image"].partition(",")[2]) == file
    expect(page.locator(".box")).to_have_text(["<b>cup 97%"])
    ys, xs = np.nonzero((drawn := painted(page))[2:-2, 2:-2])
    assert [xs.min() + 2, ys.min() + 2, xs.max() + 3, ys.max() + 3] == pytest.approx([50, 20, 150, 80], abs=1)
    assert not drawn[40:75, 55:145].any()


def test_masks_are_drawn_and_marks_are_made_by_pointer_or_by_keyboard(page):
    y, x = np.mgrid[:100, :200]
    mask = (x > 120) & (x < 180) & ((y < x - 110) | (x > 170))  # some of its runs span several columns
    edges = np.flatnonzero(np.diff(mask.T.ravel())) + 1
    counts = np.diff([0, *edges, mask.size]).tolist()
    open_picture(page, "segment", {"masks": [{"score": 0.9, "size": [100, 200], "counts": counts}]})

    def prompt():
        sent, _ = answer_of(page, "Segment", "/v1/vision/segment")
        return {name: value for name, value in sent.items() if name not in ("model", "image")}

    assert prompt() == {}
    drawn = painted(page)
    assert (drawn & mask).sum() / (drawn | mask)[1:-1, 1:-1].sum() > 0.9

    picture = page.get_by_role("application")
    for key in ["ArrowLeft", "Space", "ArrowDown", "x", "Space", "Backspace"]:
        picture.press(key)
    assert prompt() == {"points": [[96, 50, 1], [96, 52, 0]]}
    for key in ["b", "ArrowUp", "ArrowRight", "b"]:
        picture.press(key)
    assert prompt() == {"boxes": [[96, 50, 100, 52]]}

    def at(x, y):
        frame = picture.bounding_box()
        return {"x": frame["width"] * x / 200, "y": frame["height"] * y / 100}

    picture.click(position=at(30, 70))
    assert prompt() == {"points": [[30, 70, 1]]}
    picture.hover(position=at(160, 90))
    page.mouse.down()
    picture.hover(position=at(20, 10))
    page.mouse.up()
    assert prompt() == {"boxes": [[20, 10, 160, 90]]}


def test_a_failing_route_shows_its_backlog_until_it_is_delivered(page, http, request):
    request.addfinalizer((hook := Hook().start()).close)
    request.addfinalizer(lambda: remove_routes(http))
    hook.answer, headers = lambda _: 503, bearer(key_of(http, "line"))
    sign_in(page, at="bridge")
    expect(page.get_by_role("heading", name="No routes yet")).to_be_visible()
    press(page, "Add a route")
    dialog = page.get_by_role("dialog")
    control(page, "Name").fill("mes")
    control(page, "URL").fill(hook.url)
    control(page, "Tenant").select_option("line")
    press(dialog, "Add")
    expect(control(page, "Signing secret")).to_have_value(re.compile("^whsec_"))
    press(dialog, "Done")

    ok(declare(http, "mes", hook.url, "line", outbox_bytes=2**20))  # with the secret that the hook knows
    ok(complete(http, "chat", headers))
    expect(page.get_by_role("alert")).to_contain_text("503")
    expect(fact(page, "Backlog")).to_have_text(re.compile("^1, "))
    visit(page, "Overview")
    expect(page.get_by_role("alert")).to_contain_text("mes is failing")
    hook.answer = lambda _: 204
    page.get_by_role("link", name="Open the Bridge").click()
    expect(fact(page, "Delivered")).to_have_text("1")

    press(page, "Edit mes")
    control(page, "Missed").check()
    press(dialog, "Save")
    expect(fact(page, "Outcomes")).to_have_text("answered, missed")
    assert rows(http.get("/v1/admin/routes"))["mes"]["outbox_bytes"] == 2**20
    press(page, "Remove mes")
    press(dialog, "Remove")
    expect(page.get_by_role("heading", name="No routes yet")).to_be_visible()


def test_no_page_is_wider_than_a_phone_and_dark_can_be_chosen(page, server, http):
    server.trace(complete(http, "chat", bearer(key_of(http, "w" * 100))))
    page.set_viewport_size({"width": 390, "height": 800})
    sign_in(page)
    for title in PAGES[:-1]:
        visit(page, title)
        expect(page.locator(".waiting")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390, title
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    press(page, "Switch between light and dark")
    page.reload()
    expect(page.locator("body")).not_to_have_css("background-color", light)
