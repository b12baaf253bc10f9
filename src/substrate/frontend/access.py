"""Which keys a route is for."""

from dataclasses import dataclass

from substrate.accounts.records import Role


@dataclass(frozen=True, slots=True)
class Access:
    roles: tuple[Role, ...]  # with none, it needs no key
    audited: bool = False
    traced: bool = False


OPEN = Access(())
INFERENCE = Access(("caller", "owner", "admin"), traced=True)
CALLERS = Access(INFERENCE.roles)
ANY_KEY = Access(("caller", "owner", "monitor", "admin"))
OWNER_READS = Access(("owner", "admin"))
OWNER_ACTS = Access(OWNER_READS.roles, audited=True)
MONITORS = Access(("monitor", "admin"))
ADMIN_READS = Access(("admin",))
ADMIN_ACTS = Access(ADMIN_READS.roles, audited=True)
