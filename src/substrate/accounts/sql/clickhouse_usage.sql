-- As in accounts_1.sql, a row only grows. So of its copies the largest is right, and it may be sent any number of times.
CREATE TABLE IF NOT EXISTS usage (
    tenant String, model String, hour UInt32, key String, node String, run String,
    requests UInt64, input_tokens UInt64, output_tokens UInt64, cached_tokens UInt64, cost UInt64
) ENGINE = ReplacingMergeTree(requests) PARTITION BY intDiv(hour, 31536000) ORDER BY (tenant, hour, model, key, node, run);

-- What each run of a server has charged a key, which likewise only grows.
CREATE TABLE IF NOT EXISTS spending (period String, key String, run String, cost UInt64, written DateTime DEFAULT now())
ENGINE = ReplacingMergeTree(cost) ORDER BY (period, key, run);
