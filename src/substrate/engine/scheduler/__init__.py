"""Decides what the device does next. It has no I/O, no clock and no model.

Begin with `jobs`, which defines the terms, and `scheduler`, which is the state machine. `admission` and `planner` make
their decisions by laying out an `agenda`. `costs`, `curves` and `slowdown` predict a step's time. `shares` and
`reservations` divide time among tenants and callers, `memory` divides the cache's pages, `best_effort` the slack, and
`speculation` a step's spare rows. `remote` and `latency` are the scheduler of an upstream.
"""
