-- Where a submission's code is, as JSON. Earlier ones all ran in place.
ALTER TABLE submissions ADD COLUMN code TEXT NOT NULL DEFAULT '{"in_place": true}';

CREATE TABLE targets (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

CREATE TABLE nodes (
    id TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

-- Users' tokens, registration codes and agents' credentials. Only their hashes are kept.
CREATE TABLE tokens (
    hash TEXT PRIMARY KEY,
    record TEXT NOT NULL
);

-- `scope` is `target/NAME` or `project/NAME`.
CREATE TABLE secrets (
    scope TEXT NOT NULL,
    name TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (scope, name)
);

CREATE TABLE usage (
    run TEXT NOT NULL,
    at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX usage_by_run ON usage (run, at);
