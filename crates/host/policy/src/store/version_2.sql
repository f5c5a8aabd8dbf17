-- Policy files that do not share their state are kept apart by their path, as a JSON string. It
-- comes before each `owner` in `charges`. The shared state has the empty text in its place.

-- The paths by which each such file was named. Each file here has had its copy of the shared charges.
CREATE TABLE policies (path TEXT PRIMARY KEY, policy TEXT NOT NULL) STRICT;

ALTER TABLE approvals ADD COLUMN policy TEXT NOT NULL DEFAULT '';

PRAGMA user_version = 2;
