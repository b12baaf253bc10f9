CREATE TABLE days (
    region TEXT NOT NULL,
    day INTEGER NOT NULL,  -- since 1970, in UTC
    minutes BLOB NOT NULL,  -- 1,440 bits, little-endian: those in which a probe was answered
    PRIMARY KEY (region, day)
) WITHOUT ROWID;
