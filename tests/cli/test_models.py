import json

from substrate.cli import make_app
from substrate.cli.connection import Connection
from tests.support.adapters import make_adapter
from tests.support.checkpoints import make_checkpoint
from tests.support.servers import KEY, run_command, serving


def test_add_list_and_remove(tmp_path, monkeypatch):
    def models(*arguments):
        return run_command("models", *arguments, SUBSTRATE_BASE_URL=server.url, SUBSTRATE_API_KEY=KEY)

    make_adapter(tmp_path / "night", make_checkpoint(tmp_path / "base", intermediate_size=224))
    with serving() as server:
        monkeypatch.chdir(tmp_path)
        assert "No models" in models("list").stdout
        added = models("add", "acme/chat=base", "--idle", "15m")
        assert (added.returncode, "compiling" in added.stderr) == (0, True)
        night = json.loads(models("add", "night", "night", "--base", "acme/chat", "--json").stdout)
        assert (night["base"], night["source"]) == ("acme/chat", str(tmp_path / "night"))
        table = models("list").stdout
        assert night["version"] in table
        assert added.stdout.split()[-1] in table
        refused = models("remove", "acme/chat")
        assert (refused.returncode, "is the base of night" in refused.stderr) == (1, True)
        assert models("remove", "night").stdout == "night is removed\n"
        (left,) = json.loads(models("list", "--json").stdout)["data"]
        assert (left["name"], left["idle"]) == ("acme/chat", 900)


def test_a_swap_tells_of_a_node_that_it_did_not_reach(monkeypatch, capsys):
    row = {"name": "m", "version": "2", "tenant": None, "error": "dock-2: it does not have this version yet"}
    monkeypatch.setattr(Connection, "send", lambda *_: row)
    monkeypatch.setattr(Connection, "rows", lambda *_: [])
    make_app()(["models", "add", "m", "acme/m"], result_action="return_value", exit_on_error=False)
    assert capsys.readouterr() == ("m serves version 2\n", f"{row['error']}\n")
