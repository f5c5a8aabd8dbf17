-- Times are microseconds since the Unix epoch.

-- One row for each admitted call and counter. `total` runs over a counter's rows, so the sum over
-- any window is the difference of two rows, however many lie between.
CREATE TABLE charges (
    counter TEXT NOT NULL,
    owner TEXT NOT NULL,
    time INTEGER NOT NULL,
    total INTEGER NOT NULL,
    amount INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (counter, owner, time, total)
) STRICT, WITHOUT ROWID;

CREATE TABLE approvals (
    id TEXT PRIMARY KEY,
    grant_name TEXT NOT NULL,
    session TEXT NOT NULL,
    tool TEXT NOT NULL,
    rule TEXT NOT NULL,
    reason TEXT,
    expires INTEGER NOT NULL,
    -- NULL until a person decides.
    approved INTEGER,
    -- JSON with sorted keys.
    arguments TEXT NOT NULL
) STRICT;

PRAGMA user_version = 1;
