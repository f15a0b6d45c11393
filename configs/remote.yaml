# A trainer that fetches its batches from `streampack serve configs/sft.yaml`, and never opens a shard.
service:
  urls: [http://127.0.0.1:8750]   # every replica; the token comes from $STREAMPACK_TOKEN
  timeout: 30                     # seconds of silence before another worker is asked
  give_up_after: 300              # seconds that training waits for any of them
# These two sections decide the stream, so the workers refuse values other than their own.
data:
  max_samples_per_sequence: 16
  shuffle: true
  seed: 0
packing:
  max_input_seq_length: 4096
  packing_buffer_size: 64
  algorithm: tight
  max_sequences_per_bin: 16
  make_sequence_length_divisible_by: 16
  overlong: error
# These are the trainer's own choice.
loader:
  batch_size: 8
  tail: pad
mb_spec:
  max_tokens_per_mb: 8192
  n_mbs: 4
  packing_algorithm: kk
