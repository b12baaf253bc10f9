"""Debian's ClickHouse for tests, on loopback, with a user whose password must be percent-encoded."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote
from xml.sax.saxutils import escape

import httpx

from tests.support.grids import free_ports
from tests.support.servers import until

SERVER = shutil.which("clickhouse-server") or "/usr/sbin/clickhouse-server"
USER, PASSWORD = "tracer", "p@ss/w:rd%ü"
_CONFIG = """<yandex>
    <logger><level>warning</level><log>{folder}/log</log></logger>
    <listen_host>127.0.0.1</listen_host><http_port>{port}</http_port><keep_alive_timeout>10</keep_alive_timeout>
    <path>{folder}/data/</path><mark_cache_size>268435456</mark_cache_size><timezone>Asia/Kolkata</timezone>
    <send_crash_reports><enabled>false</enabled></send_crash_reports>
    <users_config>config.xml</users_config>
    <profiles><default/></profiles><quotas><default/></quotas>
    <users><{user}>
        <password>{password}</password><networks><ip>127.0.0.1</ip></networks>
        <profile>default</profile><quota>default</quota>
    </{user}></users>
</yandex>"""


class ClickHouse:
    """One that is started again has its port and its files."""

    def __init__(self, folder):
        (self.port,), self.folder, self.process = free_ports(1), folder, None
        self.url = self.url_of("substrate")

    def url_of(self, database):
        return f"http://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{database}"

    def command(self):
        config = _CONFIG.format(folder=self.folder, port=self.port, user=USER, password=escape(PASSWORD))
        (self.folder / "config.xml").write_text(config)
        return [SERVER, f"--config-file={self.folder}/config.xml"]

    def start(self):
        def answers():
            assert self.process.poll() is None, (self.folder / "output").read_text()
            with contextlib.suppress(httpx.TransportError):
                return self.ask("SELECT 1")

        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(self.command(), cwd=self.folder, stdout=output, stderr=output)
        until(answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def ask(self, sql):
        reply = httpx.post(f"http://127.0.0.1:{self.port}", content=sql, auth=(USER, PASSWORD), timeout=300)
        assert reply.is_success, reply.text
        return reply.text.strip()


class Chdb(ClickHouse):
    """The current engine, behind as much of ClickHouse's HTTP interface as the server uses."""

    def command(self):
        super().command()
        here = Path(__file__).parent
        return [here.parents[1] / ".venv/chdb/bin/python", "-P", here / "chdb_server.py", str(self.port)]


@contextlib.contextmanager
def clickhouse(kind=ClickHouse):
    with tempfile.TemporaryDirectory() as folder:
        server = kind(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.kill()
