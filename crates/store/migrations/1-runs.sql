-- One text serves SQLite and PostgreSQL, so it uses only TEXT, BIGINT and BYTEA.

CREATE TABLE settings (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE submissions (
    id TEXT PRIMARY KEY,
    job TEXT NOT NULL,
    sealed_environment BYTEA NOT NULL
);

-- `record` is the whole run as JSON. The other columns repeat what queries select by.
CREATE TABLE runs (
    sequence BIGINT PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    project TEXT NOT NULL,
    parent TEXT NOT NULL, -- empty outside a sweep
    finished BIGINT NOT NULL,
    has_output BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX runs_by_name ON runs (name, sequence);
CREATE INDEX runs_by_parent ON runs (parent, sequence);
CREATE INDEX unfinished_runs ON runs (parent, sequence) WHERE finished = 0;
