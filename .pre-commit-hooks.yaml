- id: rlserve-check
  name: rlserve check
  description: Check that each policy is whole, replays, and fits the contract given with --against.
  entry: rlserve check
  language: python
  files: \.onnx$
  require_serial: true
