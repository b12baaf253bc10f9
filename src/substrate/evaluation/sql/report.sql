-- $selection and $groups are made of our own column names; callers' values are bound.
WITH chosen AS (
    SELECT model, tenant, node, outcome, on_time, fell_back,
        CAST(time / :period_s AS INTEGER) * :period_s AS period,
        CASE WHEN outcome = 'answered' THEN latency_ms END AS latency,
        -- The budget that a request needed: what it took, or if it was not answered, at least what was predicted.
        CASE outcome
            WHEN 'answered' THEN iif(streamed, first_token_ms, latency_ms)
            WHEN 'refused' THEN iif(budget_ms IS NULL, NULL, predicted_ms)
            WHEN 'missed' THEN max(budget_ms, latency_ms, coalesce(predicted_ms, 0))
        END AS needed
    FROM traces
    WHERE $selection
), ranked AS (
    SELECT *,
        row_number() OVER (alike ORDER BY latency NULLS LAST) * 1.0 / count(latency) OVER alike AS latency_rank,
        row_number() OVER (alike ORDER BY needed NULLS LAST) * 1.0 / count(needed) OVER alike AS needed_rank
    FROM chosen
    WINDOW alike AS (PARTITION BY $groups)
)
SELECT $groups,
    count(*) AS offered,
    count(on_time) AS budgeted,
    count(*) FILTER (WHERE on_time) AS on_time,
    count(*) FILTER (WHERE outcome = 'answered') AS answered,
    count(*) FILTER (WHERE outcome = 'answered' AND NOT on_time) AS late,
    count(*) FILTER (WHERE outcome = 'refused') AS refused,
    count(*) FILTER (WHERE outcome = 'missed') AS missed,
    count(*) FILTER (WHERE outcome = 'cancelled') AS cancelled,
    count(*) FILTER (WHERE outcome = 'invalid') AS invalid,
    count(*) FILTER (WHERE outcome = 'failed') AS failed,
    count(*) FILTER (WHERE outcome = 'unreachable') AS unreachable,
    sum(fell_back) AS fell_back,
    min(latency) FILTER (WHERE latency_rank >= 0.5) AS latency_ms_p50,
    min(latency) FILTER (WHERE latency_rank >= 0.9) AS latency_ms_p90,
    min(latency) FILTER (WHERE latency_rank >= 0.99) AS latency_ms_p99,
    min(needed) FILTER (WHERE needed_rank >= 0.99) AS budget_ms_for_99
FROM ranked
GROUP BY $groups
ORDER BY $groups
LIMIT :limit
