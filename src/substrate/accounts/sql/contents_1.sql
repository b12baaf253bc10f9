CREATE TABLE contents (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant TEXT NOT NULL,
    time REAL NOT NULL,
    id TEXT NOT NULL,
    line BLOB NOT NULL  -- as it is exported
);
CREATE INDEX contents_by_time ON contents (tenant, time);
CREATE INDEX contents_by_id ON contents (tenant, id, time);

CREATE TABLE sizes (tenant TEXT PRIMARY KEY, bytes INTEGER NOT NULL) WITHOUT ROWID;
CREATE TRIGGER added AFTER INSERT ON contents BEGIN
    INSERT INTO sizes VALUES (new.tenant, length(new.line)) ON CONFLICT DO UPDATE SET bytes = bytes + excluded.bytes;
END;
CREATE TRIGGER deleted AFTER DELETE ON contents BEGIN
    UPDATE sizes SET bytes = bytes - length(old.line) WHERE tenant = old.tenant;
END;
