"""Serves chdb on loopback as ClickHouse's HTTP interface does. It runs in chdb's own environment."""

import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from chdb.session import Session

quiet = Path("engine.xml").absolute()
quiet.write_text("<clickhouse><send_crash_reports><enabled>false</enabled></send_crash_reports></clickhouse>")
session, lock = Session(f"{Path('data').absolute()}?config-file={quiet}"), threading.Lock()


def run(parameters, body):
    session.query(f"USE `{parameters.pop('database', 'default')}`")
    parameters.pop("wait_end_of_query", None)
    insert = parameters.pop("query", None)
    for name, value in parameters.items():
        session.query(f"SET {name} = {value}")
    if insert:
        (rows := Path("rows").absolute()).write_bytes(body)
        return session.query(insert.replace(" FORMAT ", f" FROM INFILE '{rows}' FORMAT ")).bytes()
    query, _, form = body.decode().partition(" FORMAT ")
    return session.query(query, form or "TabSeparated").bytes()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        try:
            with lock:
                status, reply = 200, run(dict(parse_qsl(urlsplit(self.path).query)), body)
        except Exception as error:
            status, reply = 500, str(error).encode()
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply)


ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
