"""Wires the Grid's parts together, and sees this node from joining to leaving."""

import asyncio
import contextlib
import secrets
import ssl
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from substrate.accounts.accounts import Accounts
from substrate.accounts.record_store import Records as Changes
from substrate.bridge.bridge import Bridge
from substrate.compiler.formats import FP8_CAPABILITY
from substrate.core.errors import RequestError, SetupError, SubstrateError, UnavailableError
from substrate.core.faults import log, log_fault
from substrate.core.versions import are_one_model
from substrate.evaluation.evaluation import Evaluation
from substrate.evaluation.uptime import Uptime
from substrate.frontend.node import Node
from substrate.grid.contents import GridContents
from substrate.grid.models.admin import GridModelAdmin
from substrate.grid.models.artifacts import Artifacts
from substrate.grid.models.cards import GridCards
from substrate.grid.models.placement import Placement
from substrate.grid.models.reconciler import Reconciler
from substrate.grid.peers import codec, messages
from substrate.grid.peers.calls import Callee, Caller, Reply, Send
from substrate.grid.peers.enrolment import Enrolment
from substrate.grid.peers.heartbeat import Heartbeat
from substrate.grid.peers.link import Link
from substrate.grid.peers.members import Members
from substrate.grid.peers.notices import Notices
from substrate.grid.rates import Rates
from substrate.grid.rotation import Rotation
from substrate.grid.routing.dispatcher import Dispatcher
from substrate.grid.routing.hosting import compute, keep_reserved
from substrate.grid.shared.bus import Bus, topic_for
from substrate.grid.shared.feed import Feed
from substrate.grid.shared.record_store import CATCH_UP_S, UNCHANGED, Line, SharedRecordStore
from substrate.grid.shared.records import NodeRecord, Records, decode_model
from substrate.grid.shared.stream import Stream
from substrate.registry.listing import Listing
from substrate.store.backup import GRID_COPIES
from substrate.store.shipping import Sender, Shipper

DEFAULT_REGION = "default"
FIRST_JOIN_S = 15.0  # for NATS, which may be starting too
_REJOIN_S = 3.0
_GRACE_S = 2.0  # for load balancers to notice that a node is leaving
_LAST_RECORDS_S = 5.0
_MOST_COPIED_PER_S = 1000  # about a third of what a node can


@dataclass(frozen=True)
class GridSettings:
    """What a node is told of its Grid."""

    urls: tuple[str, ...]  # of NATS
    region: str
    advertise: str | None
    tenant: str  # that the node is dedicated to
    tls: ssl.SSLContext  # for calling NATS and other nodes


class Grid:
    def __init__(
        self,
        settings: GridSettings,
        url: str,
        declared: Mapping[str, Listing],
        data_dir: Path,
        bus: Bus,
        node: Node,
        accounts: Accounts,
        evaluation: Evaluation,
        bridge: Bridge,
        uptime: Uptime,
    ) -> None:
        own = NodeRecord(
            name=node.name,
            url=settings.advertise or url,
            region=settings.region,
            run=secrets.token_hex(8),
            engines=len(node.engines),
            keys=bus.keyring.ids,
            declared={name: node.catalog.owner_of(name) or "" for name in declared},
            tenant=settings.tenant,
            has_fp8=any(x.hardware.capability >= FP8_CAPABILITY for x in node.engines if x.device.is_gpu),
            has_trace_store=bool(evaluation.shipper),
        )
        record_store, retention = accounts.register.record_store, evaluation.retention
        assert isinstance(record_store, SharedRecordStore)
        self.bus, self._settings, self._own = bus, settings, own
        self._node, self._accounts, self._record_store, self._bridge = node, accounts, record_store, bridge
        self._records = records = Records(accounts.register)
        self.members = members = Members(own, records, bus, accounts)
        artifacts = Artifacts(bus, data_dir / GRID_COPIES, own.region)
        placement = Placement(members, records)
        self._reconciler = reconciler = Reconciler(node, declared, members, records, artifacts, placement)
        self.cards = GridCards(members, records)
        self.dispatcher = Dispatcher(node, members, self.cards)
        self.model_admin = GridModelAdmin(record_store, records, members, self.cards, artifacts)
        self._enrolment = Enrolment(own, record_store, records, members, artifacts)
        self.contents = GridContents(accounts.contents, record_store, records, members)
        limits: dict[str, Any] = {"max_age": min(retention.age_s, 10**9), "max_bytes": retention.size_bytes}
        self._feeds = [Feed(each, Stream(bus, each.name), compacts=True) for each in (accounts.audit, uptime)]
        if shipper := evaluation.shipper:
            shipper.node_count, shipper.is_draining = lambda: len(members.peers) + 1, lambda: members.me.record.drained
        else:
            self._feeds.append(Feed(evaluation.shared, Stream(bus, "traces", **limits), compacts=False))
            self._feeds.append(Feed(accounts.meter, Stream(bus, accounts.meter.name), compacts=True))
        evaluation.senders = lambda: [Sender(x.name, x.healthy, x.record.has_trace_store) for x in members]
        self._evaluation, self._was_advised = evaluation, False
        senders: list[Feed | Shipper] = [*self._feeds, *filter(None, [shipper])]
        self._heartbeat = Heartbeat(node, members, senders, reconciler.stock, placement.replicas, bridge)
        self._notices, self._rates = Notices(bus, members), Rates(bus, members, accounts)
        self._rotation = Rotation(bus, record_store, records, members)
        self._tasks: set[asyncio.Task[None]] = set()
        self._links: set[Link] = set()  # that other nodes have made
        self._has_joined = False

        accounts.on_use = lambda *use: (self._rates if members.is_large else self._heartbeat).note_use(*use)
        uptime.speaks_first = lambda: not members.is_large or members.keeper_of(own.region, own.region) is members.me
        record_store.announce = self._announce
        self._callee = self._callee_for(lambda frame: caller.receive(frame))
        members.me.caller = caller = Caller(self._callee.receive, members.me.note_load)
        watch = evaluation.metrics.watch
        watch("grid_nats_up", "Whether this node is connected to NATS.", lambda: bus.is_up)
        watch("grid_nodes_healthy", "Nodes that this one can reach, and itself.", lambda: len(members.healthy))
        watch("grid_needs_trace_store", "Whether the Grid has outgrown copying its traces.", lambda: bool(self.advice))

    @property
    def advice(self) -> str | None:
        """For a Grid that is outgrowing every node's keeping of every trace."""
        nodes, rate = len(self.members.peers) + 1, self._evaluation.shared.copied_per_s
        if self._evaluation.shipper or not (self.members.is_large or rate > _MOST_COPIED_PER_S):
            return None
        load = f"This Grid has {nodes} nodes, and {self._own.name} copies {rate:.0f} traces a second from the others"
        return f"{load}. That work grows with the Grid; give every node --trace-store."

    async def join(self) -> None:
        """A node that has been in the Grid before starts without NATS too."""
        self._spawn(self.bus.run(), self._record_store.run(), self.members.run(self._settings.tls))
        loop, has_a_copy = asyncio.get_running_loop(), self._record_store.has_a_copy
        limit = loop.time() + (_REJOIN_S if has_a_copy else FIRST_JOIN_S)
        while True:
            try:
                await self._record_store.carry_over()
                await self._enrolment.check_name()
                for stream in self._notices.stream, *(feed.stream for feed in self._feeds):
                    await stream.open()
                await self._enrolment.enrol()
                break
            except UnavailableError as error:
                if loop.time() < limit:
                    await asyncio.sleep(0.1)
                    continue
                reason = error.message.removesuffix(f"; {UNCHANGED}")
                if not has_a_copy:
                    raise SetupError(f"--grid: {reason}") from None
                log.warning("%s; this node starts on what it knew", reason)
                break
        self._has_joined = True
        self._spawn(self._heartbeat.run(self.bus), self._reconciler.run(), self._keep_up(), self._rates.run())
        self._spawn(self._notices.keep_reading(), self._notices.keep_posting(), self._rotation.run())
        for feed in self._feeds:
            self._spawn(feed.keep_reading(), feed.keep_sending())
        if self.bus.is_up:
            await self._notices.catch_up()
        await self.members.try_followed()

    @contextlib.asynccontextmanager
    async def loading(self) -> AsyncIterator[None]:
        """Encloses the loading of the models that the node was started with."""
        brought = await self._reconciler.prepare()
        yield
        self._heartbeat.renew()
        self._check_declarations()
        await self._reconciler.begin()
        await self._tell_of(state="ready")
        for name in sorted(brought.keys() - self._records.models.keys(), key=lambda name: bool(brought[name].base)):
            try:
                await self.model_admin.put(name, brought[name], None, self._node.catalog.places_of(name, brought[name]))
            except SubstrateError as error:
                log.warning("%s is not in the Grid's list until a later start: %s", name, error.message)

    async def leave(self) -> None:
        """Requests that come meanwhile go to other nodes."""
        await self._tell_of(state="leaving")
        if len(self.members.healthy) > 1:
            await asyncio.sleep(_GRACE_S)

    async def close(self) -> None:
        if self._heartbeat.state == "loading":
            await self._enrolment.withdraw()
        else:  # the others have yet to hear of its keys' last use
            await self._heartbeat.send(self.bus)
            await self._rates.flush()
        await self._accounts.flush()
        try:
            async with asyncio.timeout(_LAST_RECORDS_S):
                for feed in self._feeds if self._has_joined else ():
                    await feed.flush()
        except (SubstrateError, TimeoutError):
            log.warning("NATS lacks this node's last records; it gets them when the node is started again")
        self._callee.close()
        while running := [task for task in self._tasks if task.cancel()]:  # NATS's client may swallow a cancellation
            await asyncio.wait(running, timeout=0.2)

    async def attend(self, link: Link) -> None:
        """Answers another node's calls, for as long as its link lasts."""
        self._links.add(link)
        try:
            with contextlib.closing(self._callee_for(link.send)) as callee:
                await link.run(callee.receive, codec.decode_calls)
        finally:
            self._links.remove(link)

    async def hang_up(self, _: object) -> None:
        for link in self._links:
            link.end()

    async def change_node(self, name: str, **changes: Any) -> None:
        await self._record_store.change(lambda: {("node", name): replace(self._find(name), **changes)})

    async def remove_node(self, name: str) -> None:
        def decide() -> Changes:
            if any(each.name == self._find(name).name for each in self.members.healthy):
                raise RequestError(f"the node {name} is running; stop it first", status=409, code="conflict")
            owed = {("erasure", key): None for key, each in self._records.erasures.items() if each.node == name}
            return {**owed, ("node", name): None}

        await self._record_store.change(decide)
        with contextlib.suppress(UnavailableError):
            await self._notices.stream.purge(topic_for(name))

    async def _announce(self, last: int, lines: Sequence[Line]) -> None:
        """That this node has joined can wait for the stream, or each start would make a link to every node.

        A node that has turned to a new secret reads another stream, in which it would wait for `last` in vain.
        """
        is_own = all(line[:2] == ("node", self._own.name) for line in lines)
        patience_s = 1 if is_own or any(line[0] == "secret" for line in lines) else CATCH_UP_S
        await self.members.ask_all(messages.Changed(last, lines), patience_s, self.members.linked if is_own else None)

    def _find(self, name: str) -> NodeRecord:
        if not (record := self._records.nodes.get(name)):
            message = f"there is no node {name[:253]!r}; there are: {', '.join(sorted(self._records.nodes)[:20])}"
            raise RequestError(message, status=404, code="node_not_found", param="name")
        return record

    def _callee_for(self, send: Send) -> Callee:
        return Callee(send, self._answer, lambda: self._node.request_count)

    async def _answer(self, message: object, reply: Reply) -> object:
        me = self.members.me
        match message:
            case messages.Work():
                return await compute(self._node, message, reply)
            case messages.Reserve():
                await keep_reserved(self._node, message, reply)
            case messages.Hello(known):
                return me.beat, None if known == me.beat.stock else me.stock
            case messages.Changed(last, lines):
                await self._record_store.hear(last, lines)
            case messages.Trial(record):
                try:
                    return await self._reconciler.try_out(decode_model(record))
                finally:
                    self._heartbeat.renew()
            case messages.Settle(name):
                await self._record_store.catch_up()  # it may have seemed lost when the change was announced
                await self._reconciler.settle(name)
                self._heartbeat.renew()
            case messages.Look(names):
                await self.members.look(names)
            case messages.Export():
                await self.contents.send_own(message, reply)
            case messages.Backlogs():
                return self._bridge.backlogs
            case messages.Erase(tenant, id):
                return await self._accounts.contents.delete(tenant, id)
            case codec.Unknown(what):
                raise UnavailableError(f"the node {me.name} runs an earlier release, which does not know {what}")
        return None

    async def _tell_of(self, state: messages.State) -> None:
        self._heartbeat.state = state
        self._heartbeat.renew()
        await self.members.ask_all(messages.Look([self._own.name]), 1, self.members.linked)

    def _check_declarations(self) -> None:
        """Two models under one name would give callers now one's answers and now the other's."""
        me = self.members.me
        for name in self._own.declared.keys() & me.stock.keys() - self._records.models.keys():
            for member, theirs in self.cards.holdings(name):
                own, other = me.stock[name].row, theirs.row
                is_replica = other.source == own.source or are_one_model(other.version, own.version)
                if member.healthy and theirs.card and not is_replica:
                    advice = "give this one another name, or swap it everywhere with `substrate models add`"
                    raise SetupError(f"the node {member.name} serves {name} from {other.source}; {advice}")

    async def _keep_up(self) -> None:
        """With what could not be done while NATS was down, or has to be done again because NATS lost it."""
        while True:
            if not self._was_advised and (advice := self.advice):
                log.warning("%s", advice)
                self._was_advised = True
            await self.contents.delete_owed()
            with contextlib.suppress(SubstrateError):
                if self._record_store.may_have_unsent:
                    await self._record_store.carry_over()
                await self._enrolment.renew()
            await asyncio.sleep(1)

    def _spawn(self, *works: Coroutine[Any, Any, None]) -> None:
        def note_end(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (fault := task.exception()):
                log_fault("a part of the Grid died", fault)
                self._node.fail("a part of the Grid has died; restart the server")

        for task in map(asyncio.create_task, works):
            self._tasks.add(task)
            task.add_done_callback(note_end)
