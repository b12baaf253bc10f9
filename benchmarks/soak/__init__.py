"""The soak: every kind of request over every protocol, on a Grid that suffers faults, and a verdict on what came of it.

`stage` starts the Grid, `load` sends the `cases` through the `protocols`, and `faults` does the harm. What they and
`evidence` see goes into a `ledger`, which is all that the `verdict` reads.
"""
