# Supervised fine-tuning. Only `sources` and `max_input_seq_length` are required.
# yaml-language-server: $schema=schema.json
data:
  sources: shards/demo            # for raw files, also set prepare.tokenizer
packing:
  max_input_seq_length: 4096      # the width of a row, in tokens
loader:
  batch_size: 8                   # rows for each rank in one step
mb_spec:
  max_tokens_per_mb: 8192         # the most tokens in one forward pass
