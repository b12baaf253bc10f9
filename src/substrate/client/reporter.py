"""Tells the service of each fallback, in the background, and keeps trying through an outage."""

import atexit
import dataclasses
import itertools
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import httpx

from substrate.core.traces import Fallback

RETRY_S = 2.0
_GATHER_S = 0.1  # also keeps this work away from the deadline that has just passed
_LOYALTY_S = 600  # a report must reach the server that has its request's trace, unless that one seems gone for good
_MAX_WAITING = 100_000
_MAX_BATCH = 1000

log = logging.getLogger("substrate")


class Reporter:
    """Its thread exists only while there is something to report."""

    def __init__(self, urls: Callable[[], Sequence[str]], http: httpx.Client) -> None:
        self._urls, self._http = urls, http
        self._waiting: dict[str | None, deque[Fallback]] = {}  # by the address that may have the request
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._tried = threading.Event()
        self._thread: threading.Thread | None = None

    def report(self, fallback: Fallback, url: str | None) -> None:
        with self._lock:
            if sum(map(len, self._waiting.values())) < _MAX_WAITING:
                self._waiting.setdefault(url, deque()).append(fallback)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="substrate-reports", daemon=True)
                self._thread.start()
                atexit.register(self.flush)

    def flush(self) -> None:
        """Waits up to a second for one more try. What that does not deliver is still tried while the process lives."""
        if self._waiting:
            self._tried.clear()
            self._hurry.set()
            self._tried.wait(1)

    def _run(self) -> None:
        wait_s = _GATHER_S
        while True:
            self._hurry.wait(wait_s)
            self._hurry.clear()
            for origin in list(self._waiting):
                while origin in self._waiting and self._send_some(origin):
                    pass
            self._tried.set()
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    atexit.unregister(self.flush)
                    return
            wait_s = RETRY_S

    def _send_some(self, origin: str | None) -> bool:
        with self._lock:
            batch = list(itertools.islice(self._waiting[origin], _MAX_BATCH))
        body = {"data": [dataclasses.asdict(fallback) for fallback in batch]}
        for url in [origin] if origin and time.time() - batch[0].time < _LOYALTY_S else self._urls():
            try:
                response = self._http.post(f"{url}/v1/traces/fallbacks", json=body, timeout=RETRY_S)
            except httpx.RequestError:
                continue
            if response.status_code < 500 and response.status_code != 429:
                if not response.is_success:  # and it would be refused again
                    log.warning("%s refused %d fallback reports with status %d", url, len(batch), response.status_code)
                with self._lock:
                    for _ in batch:
                        self._waiting[origin].popleft()
                    if not self._waiting[origin]:
                        del self._waiting[origin]
                return True
        return False
