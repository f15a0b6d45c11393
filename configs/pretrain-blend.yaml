# Pre-training on a blend, for a number of steps. Weights are shares of tokens.
# yaml-language-server: $schema=schema.json
data:
  sources:
    - {name: web, path: shards/web, weight: 0.8}
    - {name: code, path: shards/code, weight: 0.2}
  phases:
    - {tokens: 8_000_000}         # with the sources' own weights
    - {tokens: 2_000_000, weights: {web: 0.5, code: 0.5}, max_input_seq_length: 8192}
packing:
  max_input_seq_length: 4096
  overlong: split                 # long documents go on in further packs
loader:
  global_batch_size: 64           # packs in a step, whatever the number of ranks
  endless: true
mb_spec:
  max_tokens_per_mb: 16384
