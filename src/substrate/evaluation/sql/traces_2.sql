ALTER TABLE traces ADD COLUMN cause TEXT;
ALTER TABLE traces ADD COLUMN param TEXT;
ALTER TABLE traces ADD COLUMN fault TEXT;
ALTER TABLE traces ADD COLUMN address TEXT;
ALTER TABLE traces ADD COLUMN busy_ms REAL;
ALTER TABLE traces ADD COLUMN step_ms REAL;
ALTER TABLE traces ADD COLUMN input_ms REAL;
ALTER TABLE traces ADD COLUMN output_ms REAL;
ALTER TABLE traces ADD COLUMN booked_outputs INTEGER;
ALTER TABLE traces ADD COLUMN cache_part REAL;
UPDATE blocks SET packed = NULL;  -- they have two more fields
