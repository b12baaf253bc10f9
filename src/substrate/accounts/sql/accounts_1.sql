-- What admins set, each record as the JSON of its kind's type: tenants, keys, prices and routes, and a Grid's own.
-- A deleted one keeps its row, without a body. Of a key there is only a digest, but a route has its secrets in full.
CREATE TABLE register (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    body TEXT,
    serial INTEGER NOT NULL UNIQUE,  -- rises with each change, so that a server can read what is new
    stamp INTEGER NOT NULL,  -- of a Grid's change: milliseconds since 1970, or one more than any before; else 0
    PRIMARY KEY (kind, name)
);

-- Each run of a server sums into rows of its own, which only grow. So of two copies of a row, the larger is right.
CREATE TABLE usage (
    tenant TEXT NOT NULL,
    model TEXT NOT NULL,
    hour INTEGER NOT NULL,  -- its start, in seconds since 1970
    key TEXT NOT NULL,  -- its id
    node TEXT NOT NULL,
    run TEXT NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cached_tokens INTEGER NOT NULL,
    cost INTEGER NOT NULL,  -- in the unit of the prices
    PRIMARY KEY (tenant, model, hour, key, node, run)
) WITHOUT ROWID;

-- The same costs, summed for the spending caps.
CREATE TABLE spending (
    period TEXT NOT NULL,  -- total, 2026-01 or 2026-01-31
    key TEXT NOT NULL,
    cost INTEGER NOT NULL,
    PRIMARY KEY (period, key)
) WITHOUT ROWID;

-- The columns are the fields of an Entry.
CREATE TABLE audit (
    id TEXT PRIMARY KEY,
    time REAL NOT NULL,
    action TEXT NOT NULL,
    status INTEGER NOT NULL,
    error TEXT,
    key TEXT,
    tenant TEXT,
    address TEXT,
    target TEXT,
    details TEXT,  -- a JSON object
    count INTEGER NOT NULL
);
CREATE INDEX audit_by_time ON audit (time);
CREATE INDEX denials_by_time ON audit (time) WHERE action = 'denied';
