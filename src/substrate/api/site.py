"""All that lies behind the routes. What a node does by itself, a Grid does over all of its nodes."""

from substrate.evaluation.uptime import Uptime
from substrate.frontend.gate import Gate
from substrate.frontend.prober import Prober
from substrate.grid.grid import DEFAULT_REGION, Grid
from substrate.registry.admin import ModelAdmin


class Site:
    def __init__(self, gate: Gate, uptime: Uptime, grid: Grid | None) -> None:
        self.gate, self.node, self.uptime, self.grid = gate, gate.node, uptime, grid
        self.model_admin = grid.model_admin if grid else ModelAdmin(gate.node.name, gate.node.catalog)
        self.contents = grid.contents if grid else gate.accounts.contents
        self.region = grid.members.me.record.region if grid else DEFAULT_REGION
        self.prober = Prober(gate.node, uptime, self.region, lambda: not gate.dispatcher.unready)
