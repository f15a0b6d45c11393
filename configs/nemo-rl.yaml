# NeMo-RL's layout. Name the shards with an override: load_config(path, ["data.sources=shards/demo"]).
policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct   # the trainer's own keys are ignored
  max_total_sequence_length: 4096
  train_micro_batch_size: 2
  make_sequence_length_divisible_by: 8
  sequence_packing:
    enabled: true
    fuse_loss: true
    algorithm: balanced_greedy_knapsack
    max_sequences_per_bin: 16
    train_mb_tokens: ${mul:${policy.max_total_sequence_length}, ${policy.train_micro_batch_size}}
  dynamic_batching:
    enabled: false
  megatron_cfg:
    enabled: true
    tensor_model_parallel_size: 2
    sequence_parallel: true
    context_parallel_size: 2
data:
  max_input_seq_length: ${policy.max_total_sequence_length}
  energon:
    packing_buffer_size: 64       # null: one sample a row
    max_samples_per_sequence: 16
