# Pre-training on a blend, for a number of steps. Weights are shares of tokens.
# yaml-language-server: $schema=schema.json
data:
  sources:
    - {path: shards/web, weight: 0.8}
    - {path: shards/code, weight: 0.2}
  epoch_tokens: 10_000_000        # unset: the sum of the sources
packing:
  max_input_seq_length: 4096
  overlong: split                 # long documents go on in further packs
loader:
  global_batch_size: 64           # packs in a step, whatever the number of ranks
  num_workers: 2
  endless: true
  balance: kk
mb_spec:
  max_tokens_per_mb: 16384
