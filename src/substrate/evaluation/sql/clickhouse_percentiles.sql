-- quantilesExact takes the rank floor(level * n). With a level just under p / 100, that is the nearest rank.
SELECT {columns}
    quantilesExactIf(0.499999999999, 0.899999999999, 0.989999999999)(latency, latency > 0),
    quantilesExactIf(0.989999999999)(needed, needed > 0),
    quantilesExactIf(0.499999999999)(budget, budget > 0),
    quantilesExactIf(0.499999999999, 0.989999999999)(used, used > 0)
FROM traces WHERE {tests} {group_by} LIMIT {limit}
