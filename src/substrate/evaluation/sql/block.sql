SELECT number, time, model, tenant, node, outcome, cause, coalesce(on_time, -1), fell_back,
    iif(outcome = 'answered', latency_ms, NULL),
    -- The budget that a request needed: what it took, or if it was not answered, at least what was predicted.
    CASE outcome
        WHEN 'answered' THEN iif(streamed, first_token_ms, latency_ms)
        WHEN 'refused' THEN iif(budget_ms IS NULL, NULL, predicted_ms)
        WHEN 'missed' THEN max(budget_ms, latency_ms, coalesce(predicted_ms, 0))
    END,
    budget_ms, coalesce(busy_ms, 0)
FROM traces
WHERE number >= :block << 12 AND number < (:block + 1) << 12
    AND +time >= :since AND +time < :until  -- the + keeps SQLite from reading by the index of times
