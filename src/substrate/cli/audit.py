"""substrate audit"""

from substrate.cli.connection import Connection
from substrate.cli.flags import After, Json, PageSize, Since, Until
from substrate.cli.output import print_page

_COLUMNS = "time", "action", "target", "status", "error", "key", "tenant", "address", "count", "id"


def audit(
    *,
    limit: PageSize = 20,
    after: After = None,
    since: Since = None,
    until: Until = None,
    json: Json = False,
    connection: Connection = Connection(),
) -> None:
    """List the newest admin actions and failed authentications."""
    page = connection.get("/v1/admin/audit", limit=limit, after=after, since=since, until=until)
    print_page(page, json, _COLUMNS, "No entries match.")
