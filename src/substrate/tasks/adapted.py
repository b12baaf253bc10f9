"""A model with an adapter. Its jobs are its base's, in the base's lanes, so they share steps with all the others."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from substrate.backends.contract import Loadable
from substrate.tasks.contract import Caller, Job, Model


class AdaptedModel:
    def __init__(self, base: Model, adapter: Loadable, version: str) -> None:
        self.kind, self.engines, self.version = base.kind, base.engines, version
        self.adapter, self._base = adapter, base

    @property
    def context(self) -> int:
        return self._base.context

    async def open(self, request: Any, caller: Caller[Any]) -> Sequence[Job]:
        jobs = await self._base.open(request, dataclasses.replace(caller, scope=caller.scope + self.version.encode()))
        for job in jobs:
            job.adapter = self.adapter
        return jobs
