CREATE TABLE traces (
    record BLOB NOT NULL UNIQUE,  -- random, so that a record which is delivered twice counts once
    id TEXT NOT NULL,
    time REAL NOT NULL,
    tenant TEXT NOT NULL,
    model TEXT,
    version TEXT,
    kind TEXT,
    node TEXT,
    budget_ms REAL,
    token_budget_ms REAL,
    streamed INTEGER NOT NULL,
    predicted_ms REAL,
    queue_ms REAL,
    compute_ms REAL,
    first_token_ms REAL,
    latency_ms REAL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    outcome TEXT NOT NULL,
    error TEXT,
    on_time INTEGER,
    fell_back INTEGER NOT NULL,
    fallback_reason TEXT,
    UNIQUE (id, tenant)
);
CREATE INDEX traces_by_time ON traces (time);
