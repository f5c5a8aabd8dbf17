-- A dump of the policy.sqlite that the policy code of commit 72a1bfd wrote.
BEGIN TRANSACTION;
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
INSERT INTO "approvals" VALUES('d837826018d1','local','default','reset','tools.reset.action',NULL,1798694190851750,1,'{}');
CREATE TABLE charges (
    counter TEXT NOT NULL,
    owner TEXT NOT NULL,
    time INTEGER NOT NULL,
    total INTEGER NOT NULL,
    amount INTEGER NOT NULL,
    expires INTEGER NOT NULL,
    PRIMARY KEY (counter, owner, time, total)
) STRICT, WITHOUT ROWID;
INSERT INTO "charges" VALUES('cells','["local"]',1798693290850789,1,1,1798779690850789);
INSERT INTO "charges" VALUES('cells','["local"]',1798693290851132,2,1,1798779690851132);
COMMIT;
PRAGMA user_version = 1;
