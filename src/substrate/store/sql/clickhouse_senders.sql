-- Each node's last word on what it has yet to send.
CREATE TABLE IF NOT EXISTS senders (
    node String,
    unsent_since UInt32,  -- 0 if it has sent all
    has_stopped UInt8,
    written DateTime DEFAULT now(),
    serial UInt64  -- orders those of one second
) ENGINE = ReplacingMergeTree(written) ORDER BY node;
