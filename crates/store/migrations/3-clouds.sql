-- What the caller agreed to rent, as JSON.
ALTER TABLE submissions ADD COLUMN rental TEXT NOT NULL DEFAULT 'null';

-- Rented machines. They stay when they have ended, as the record of what was spent.
CREATE TABLE machines (
    name TEXT PRIMARY KEY,
    -- The largest BIGINT while it may be billing.
    ended_at BIGINT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX machines_by_end ON machines (ended_at);

-- Their keys are among the secrets, under the scope `credential/NAME`.
CREATE TABLE credentials (
    name TEXT PRIMARY KEY,
    record TEXT NOT NULL
);
