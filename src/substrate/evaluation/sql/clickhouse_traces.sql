-- No row is ever changed. One counts unless its batch is void or it has been superseded.
CREATE TABLE IF NOT EXISTS traces (
    batch UInt64,
    row_id UInt64,
    record UInt64,  -- the same in each copy and version of a trace
    id_hash UInt64,
    time Float64,
    model UInt64,  -- digests, which are in `names`
    tenant UInt64,
    node UInt64,
    outcome UInt8,  -- as in blocks.py
    cause UInt8,
    on_time Int8,
    fell_back UInt8,
    latency UInt32,  -- these four as `to_codes` gives them
    needed UInt32,
    budget UInt32,
    used UInt32,
    busy_ms Float32,
    id String,
    body String  -- all of the trace's fields, as an array in MessagePack
) ENGINE = MergeTree PARTITION BY intDiv(toUInt32(time), 86400) ORDER BY time;

CREATE TABLE IF NOT EXISTS names (digest UInt64, name String) ENGINE = ReplacingMergeTree ORDER BY digest;

CREATE TABLE IF NOT EXISTS void_batches (batch UInt64) ENGINE = ReplacingMergeTree ORDER BY batch;

CREATE TABLE IF NOT EXISTS superseded (whole_s UInt32, row_id UInt64)
ENGINE = MergeTree PARTITION BY intDiv(whole_s, 86400) ORDER BY whole_s;

-- An index of all traces by id.
CREATE TABLE IF NOT EXISTS ids (
    id_hash UInt64, tenant UInt64, time Float64, record UInt64, outcome UInt8, fell_back UInt8, batch UInt64, row_id UInt64
) ENGINE = MergeTree PARTITION BY intDiv(toUInt32(time), 86400) ORDER BY id_hash SETTINGS index_granularity = 1024;

CREATE MATERIALIZED VIEW IF NOT EXISTS {database}.to_ids TO {database}.ids
AS SELECT id_hash, tenant, time, record, outcome, fell_back, batch, row_id FROM {database}.traces;

-- And a small one of those that fell back, since every batch is looked up in it.
CREATE TABLE IF NOT EXISTS reported (id_hash UInt64, tenant UInt64, time Float64)
ENGINE = MergeTree PARTITION BY intDiv(toUInt32(time), 86400) ORDER BY id_hash SETTINGS index_granularity = 256;

CREATE MATERIALIZED VIEW IF NOT EXISTS {database}.to_reported TO {database}.reported
AS SELECT id_hash, tenant, time FROM {database}.traces WHERE fell_back = 1;
