-- `kind` is `user`, `project` or `webhook`. A webhook's URL is among the secrets, under the scope `webhook/NAME`.
CREATE TABLE team (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (kind, name)
);

CREATE TABLE audit (
    sequence BIGINT PRIMARY KEY,
    actor TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX audit_by_actor ON audit (actor, sequence);

-- What webhooks are to be told. Those that must not be told twice stay a while, with the largest BIGINT as `due`.
CREATE TABLE deliveries (
    id TEXT PRIMARY KEY,
    due BIGINT NOT NULL,
    made BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX deliveries_by_due ON deliveries (due);

-- The store fills these in for earlier runs. Members of sweeps stay out of the indexes, so that they cost no more.
-- `parent` comes first all the same, or SQLite would take `runs_by_parent`.
ALTER TABLE runs ADD COLUMN state TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN kind TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN owner TEXT NOT NULL DEFAULT '';
ALTER TABLE runs ADD COLUMN target TEXT NOT NULL DEFAULT '';
CREATE INDEX runs_by_project ON runs (parent, project, sequence) WHERE parent = '';
CREATE INDEX runs_by_state ON runs (parent, state, sequence) WHERE parent = '';
CREATE INDEX runs_by_kind ON runs (parent, kind, sequence) WHERE parent = '';
CREATE INDEX runs_by_owner ON runs (parent, owner, sequence) WHERE parent = '';
CREATE INDEX runs_by_target ON runs (parent, target, sequence) WHERE parent = '';
-- Only a search repeats its last condition, so no other query takes it.
CREATE INDEX runs_to_search ON runs (parent, sequence, name, id, project) WHERE parent = '' AND name <> '';
