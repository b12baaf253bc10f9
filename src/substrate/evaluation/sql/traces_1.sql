-- Past the first two, the columns are the fields of a Trace.
CREATE TABLE traces (
    number INTEGER PRIMARY KEY,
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
    key TEXT,
    cost INTEGER
);
CREATE UNIQUE INDEX traces_by_id ON traces (id, tenant);
CREATE INDEX traces_by_time ON traces (time);
CREATE INDEX traces_by_tenant ON traces (tenant, time);
CREATE INDEX unanswered_traces ON traces (outcome, time) WHERE outcome != 'answered';

-- What a report needs of each 4,096 traces.
CREATE TABLE blocks (
    number INTEGER PRIMARY KEY,  -- that of its traces, >> 12
    earliest REAL,  -- of their times, when it was packed
    latest REAL,
    packed BLOB  -- as in blocks.py; NULL while it is out of date
);
CREATE INDEX stale_blocks ON blocks (number) WHERE packed IS NULL;

CREATE TABLE tenants (tenant TEXT PRIMARY KEY, traces INTEGER NOT NULL) WITHOUT ROWID;

CREATE TRIGGER added AFTER INSERT ON traces BEGIN
    INSERT INTO blocks (number) VALUES (new.number >> 12)
        ON CONFLICT DO UPDATE SET packed = NULL WHERE packed IS NOT NULL;
    INSERT INTO tenants VALUES (new.tenant, 1) ON CONFLICT DO UPDATE SET traces = traces + 1;
END;
CREATE TRIGGER changed AFTER UPDATE ON traces BEGIN
    UPDATE blocks SET packed = NULL WHERE number = old.number >> 12;
END;
CREATE TRIGGER deleted AFTER DELETE ON traces BEGIN
    UPDATE blocks SET packed = NULL WHERE number = old.number >> 12;
    UPDATE tenants SET traces = traces - 1 WHERE tenant = old.tenant;
    DELETE FROM unsent WHERE stream = 'traces' AND key = old.record;
END;
