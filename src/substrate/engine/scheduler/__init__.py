"""Decides what the device does next. It has no I/O, no clock and no model.

Begin with `jobs`, its words, and `scheduler`, its state machine. `admission` and `planner` ask their questions of an
`agenda`. `costs` and `curves` predict a step's time. `shares`, `memory`, `best_effort` and `speculation` each divide
one thing: time among tenants, pages, slack, and spare rows. `remote` and `latency` do the job for an upstream.
"""
