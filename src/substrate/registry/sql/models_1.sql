-- The models that were added or swapped while a server ran. `listing` and `replaces` are JSON, with the admin route's
-- keys. `replaces` is what the server's start had declared under that name, if anything.
CREATE TABLE models (name TEXT PRIMARY KEY, listing TEXT NOT NULL, replaces TEXT);
