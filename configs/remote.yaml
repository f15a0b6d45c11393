# A trainer that fetches its batches from `streampack serve configs/sft.yaml`, and never opens a shard.
service:
  urls: [http://127.0.0.1:8750]   # every replica; the token comes from $STREAMPACK_TOKEN
# This decides the stream, so the workers refuse another value than their own.
packing:
  max_input_seq_length: 4096
# These are the trainer's own choice.
loader:
  batch_size: 8
mb_spec:
  max_tokens_per_mb: 8192
