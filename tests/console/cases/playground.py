"""Texts, sound and tensors in the playground."""

import json
import re
import time

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.console.user import (
    HOSTILE,
    answer_of,
    control,
    fact,
    key_of,
    options,
    press,
    row,
    sign_in,
    upload,
    visit,
    wait,
)
from tests.support import kinds
from tests.support.admin import ok, put
from tests.support.checkpoints import RECITAL
from tests.support.media import bursts, recorded, saved, speckles
from tests.support.servers import until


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
    press(page, "Open its trace")
    wait(page, fact(page, "Cause").filter(has_text="Too slow"))
    expect(fact(page, "Error")).to_have_text("budget_unmeetable")
    expect(page.get_by_role("group", name="Budget")).to_contain_text("0.01 ms")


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

    held = []
    page.route("**/v1/audio/transcriptions", lambda route: held.append(route), times=1)
    press(page, "Transcribe")
    upload(page, "Recording", recorded(bursts(2)), "audio/wav")
    until(lambda: held or page.wait_for_timeout(10))[0].fulfill(json=heard.value.json())
    expect(page.get_by_role("alert")).to_contain_text("Another recording was chosen")
    expect(page.locator(".segment")).to_have_count(0)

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
    page.locator(".heard button").first.click()
    expect(page.get_by_role("dialog")).to_contain_text("transcribe")


def test_a_chat_keeps_what_is_typed_stops_for_a_new_one_and_shows_a_late_stream_as_late(page, server, http, upstream):
    sign_in(page, key_of(http, "chatty"), at="playground", model="far")
    held = []
    page.route("**/v1/chat/completions", lambda route: held.append(route), times=1)
    control(page, "Message").fill("First")
    page.keyboard.press("Enter")
    page.keyboard.insert_text("Second")
    upstream.may_go_on.clear()
    until(lambda: held or page.wait_for_timeout(10))[0].continue_()
    expect(page.locator(".turn")).to_have_text(["First", "word"])
    expect(control(page, "Message")).to_have_value("Second")
    press(page, "New conversation")
    assert server.traces(1, tenant="chatty")[0]["outcome"] == "cancelled"

    control(page, "Pace (ms)").fill("200")
    press(page, "Send")
    expect(page.locator(".turn")).to_have_text(["Second", "word"])
    time.sleep(1)  # longer than the pace allows for all of its words
    upstream.may_go_on.set()
    expect(page.locator(".receipt .badge")).to_have_text("Late")
    press(page, "Open its trace")
    expect(page.get_by_role("dialog")).to_contain_text("after its time")
    page.keyboard.press("Escape")
    visit(page, "Overview")
    page.locator("td[data-name=Late] a").click()
    expect(page.locator("tbody .badge")).to_have_text(["Late"])
    page.goto("/console#/playground?model=far")
    expect(page.locator(".turn")).to_have_text(["Second", "word word word"])


def test_a_new_model_is_offered_and_on_a_phone_the_answer_comes_into_view(page, http, upstream):
    page.set_viewport_size({"width": 390, "height": 600})
    sign_in(page, at="playground", model="chat")
    control(page, "Message").fill("Kept")
    ok(put(http, "later", upstream.url))
    wait(page, options(page, "Model").filter(has_text="later"))
    expect(control(page, "Message")).to_have_value("Kept")
    ok(http.delete("/v1/admin/models/later"))
    control(page, "Model").select_option("far")
    upstream.may_go_on.clear()
    control(page, "Message").fill("Hello")
    page.keyboard.press("Enter")
    expect(page.locator(".turn.assistant")).to_be_in_viewport()
