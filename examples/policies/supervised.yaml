# yaml-language-server: $schema=../../crates/host/policy/policy.schema.json
#
# For an agent on your own machine: it computes freely, and you are asked before a file crosses
# between the sandbox and the host.
version: "1"
default: allow
tools:
  upload_file:
    action: require_approval
    reason: A file from your machine goes into the sandbox.
  download_file:
    action: require_approval
    reason: A file on your machine is written.
  execute_ipython_cell:
    # An omitted timeout is judged at its default, 120.
    require:
      - conditions: [{ path: args.timeout, op: lte, value: 600 }]
        on_deny: A cell may run for ten minutes at most.
    # Advice to a well-meaning agent: code can install in ways that no pattern sees.
    approve_if:
      - conditions: [{ path: args.code, op: regex, value: '\bpip\s+install\b' }]
        on_deny: The cell installs a package.
