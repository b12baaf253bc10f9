-- quantilesExact takes the rank floor(level * n). With a level just under p / 100, that is the nearest rank.
SELECT {groups} groupArray(way), groupArray(traces_so), sum(busy),
    quantilesExactIfMerge(0.499999999999, 0.899999999999, 0.989999999999)(latencies),
    quantilesExactIfMerge(0.989999999999)(needs),
    quantilesExactIfMerge(0.499999999999)(budgets),
    quantilesExactIfMerge(0.499999999999, 0.989999999999)(uses)
FROM (
    SELECT {columns} toUInt16(outcome * {per_outcome} + (on_time + 1) * {per_timing} + fell_back * {causes} + cause) AS way,
        count() AS traces_so, sum(busy_ms) AS busy,
        quantilesExactIfState(0.499999999999, 0.899999999999, 0.989999999999)(latency, latency > 0) AS latencies,
        quantilesExactIfState(0.989999999999)(needed, needed > 0) AS needs,
        quantilesExactIfState(0.499999999999)(budget, budget > 0) AS budgets,
        quantilesExactIfState(0.499999999999, 0.989999999999)(used, used > 0) AS uses
    FROM traces WHERE {tests} GROUP BY {groups} way
) {group_by} LIMIT {limit}
