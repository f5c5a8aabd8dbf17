-- Policy files that do not share their state are kept apart by their path, as a JSON string. It
-- comes before each `owner` in `charges`. The shared state has the empty text in its place.

-- The files that have had their copy of the shared charges.
CREATE TABLE policies (policy TEXT PRIMARY KEY) STRICT;

ALTER TABLE approvals ADD COLUMN policy TEXT NOT NULL DEFAULT '';

PRAGMA user_version = 2;
