# Supervised fine-tuning. Only `sources` and `max_input_seq_length` are required.
# yaml-language-server: $schema=schema.json
data:
  sources: shards/demo            # a folder, URL, glob or brace pattern
  max_samples_per_sequence: 16    # read order only: samples in a row from one shard
  shuffle: true
  seed: 0
packing:
  max_input_seq_length: 4096      # the pack width
  packing_buffer_size: 64
  algorithm: tight
  max_sequences_per_bin: 16       # samples in one pack
  make_sequence_length_divisible_by: 16
  overlong: error                 # or truncate, split, drop; each is counted
loader:
  batch_size: 8                   # packs for each rank in a step
  num_workers: 2
  tail: pad                       # or drop, which is counted
mb_spec:
  max_tokens_per_mb: 8192
  n_mbs: 4
  n_mbs_divisor: 1
  packing_algorithm: kk
