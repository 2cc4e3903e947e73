-- `owner` is `project NAME` or `user NAME`.
CREATE TABLE quotas (
    owner TEXT PRIMARY KEY,
    record TEXT NOT NULL
);
