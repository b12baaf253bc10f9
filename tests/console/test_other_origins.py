"""A web page that is not ours calls the server from a browser."""

import functools
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.support.checkpoints import RECITAL
from tests.support.servers import KEY

CALL = """async ([url, headers, body]) => {
    const init = body ? {method: "POST", body: JSON.stringify(body)} : {};
    init.headers = {"Content-Type": "application/json", ...headers};
    const reply = await fetch(url, init).catch(() => null);
    return reply && {status: reply.status, id: reply.headers.get("x-request-id"), text: await reply.text()};
}"""


def test_it_reads_answers_streams_and_errors_but_nothing_of_the_admins(browser, server, tmp_path):
    chat = {"model": "reciter", "messages": [{"role": "user", "content": "hello"}], "temperature": 0}
    key = {"Authorization": f"Bearer {KEY}", "Substrate-Budget-Ms": "600000"}
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        with browser.new_context() as context:
            (page := context.new_page()).goto(f"http://127.0.0.1:{site.server_port}/")
            whole, stream, refused, models, keys = (
                page.evaluate(CALL, [server.url + path, headers, body])
                for path, headers, body in [
                    ("/v1/chat/completions", key, chat),
                    ("/v1/messages", {"x-api-key": KEY}, chat | {"stream": True}),
                    ("/v1/chat/completions", {"Authorization": "Bearer wrong"}, chat),
                    ("/v1/models", key, None),
                    ("/v1/admin/keys", key, None),
                ]
            )
        site.shutdown()
    assert RECITAL in whole["text"] and whole["id"] and "message_stop" in stream["text"]
    assert (refused["status"], models["status"], keys) == (401, 200, None)
