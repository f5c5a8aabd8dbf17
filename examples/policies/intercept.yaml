# yaml-language-server: $schema=../../crates/host/policy/policy.schema.json
#
# Intercept's format. Its counters are global, and start again on the UTC minute, hour or day.
version: "1"
description: Ten cells a minute, and 900 seconds of timeouts an hour
default: deny
tools:
  execute_ipython_cell:
    rules:
      - { name: pace, rate_limit: 10/minute }
      - name: hourly budget
        conditions: [{ path: state.execute_ipython_cell.secs, op: lte, value: 900 }]
        state: { counter: secs, window: hour, increment_from: args.timeout }
  undo:
    rules: []
  # These rules apply to every tool above, and admit no other.
  "*":
    rules: [{ name: overall, rate_limit: 120/minute }]
