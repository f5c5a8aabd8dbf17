# yaml-language-server: $schema=../../crates/host/policy/policy.schema.json
#
# For a server that several people share: each token gets a budget, and the machine has one too.
version: "1"
default: deny
hide: [upload_file, download_file]
all_tools:
  limits:
    - { counter: calls, window: minute, max: 120, scope: grant }
    - { counter: calls, window: second, max: 200, scope: global }
tools:
  execute_ipython_cell:
    limits:
      # Each cell is charged its timeout, so an agent that asks for less gets more cells.
      - counter: seconds
        window: hour
        max: 7200
        scope: grant
        increment_from: args.timeout
        on_deny: The hourly budget is used up. A smaller timeout costs less.
  # These two share one counter.
  new_session:
    limits: [{ counter: sessions, window: hour, max: 20 }]
  fork_session:
    limits: [{ counter: sessions, window: hour, max: 20 }]
  close_session: {}
  last_error: {}
  read_file: {}
  reset: {}
  session_state: {}
  undo: {}
