SELECT {groups} groupArray(way), groupArray(alike), sum(busy) FROM (
    SELECT {columns} toUInt16(outcome * {per_outcome} + (on_time + 1) * {per_timing} + fell_back * {causes} + cause) AS way,
        count() AS alike, sum(busy_ms) AS busy
    FROM traces WHERE {tests} GROUP BY {groups} way
) {group_by} LIMIT {limit}
