"""How many records of one kind wait for the disk, and how many will never reach it."""

import threading


class PendingCount:
    """Any thread may count. Each record that is added ends as stored or as lost."""

    def __init__(self) -> None:
        self.waiting = self.lost = 0
        self._lock = threading.Lock()

    def note_added(self) -> None:
        with self._lock:
            self.waiting += 1

    def note_ended(self, was_stored: bool, count: int = 1) -> None:
        with self._lock:
            self.waiting -= count
            self.lost += 0 if was_stored else count
