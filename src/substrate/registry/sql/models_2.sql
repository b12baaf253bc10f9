-- What each listed model's source and draft stood for when it was first loaded. Both columns are JSON lists of the two.
-- `named` has them as they were given. `places` has a reference with its commit, a path that begins with ./ for a copy
-- in the data folder, or a whole path for what is read where it lies.
CREATE TABLE places (name TEXT PRIMARY KEY, named TEXT NOT NULL, places TEXT NOT NULL);
