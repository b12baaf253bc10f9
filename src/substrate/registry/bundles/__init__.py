"""A bundle is one file that holds a built model, for a machine with no network and no compiler."""
