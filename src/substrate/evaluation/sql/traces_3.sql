-- Traces on their way to the trace store, many to a row.
CREATE TABLE spool (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    earliest REAL NOT NULL,  -- of their times
    count INTEGER NOT NULL,
    packed BLOB NOT NULL  -- as in spool.py
);

-- The batch that is being sent. If it is still here at the next try, nobody knows how much of it arrived.
CREATE TABLE doubtful_batch (batch INTEGER NOT NULL);
