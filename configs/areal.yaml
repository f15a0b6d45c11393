# AReaL's layout. Name the shards with an override: load_config(path, ["data.sources=shards/demo"]).
# The pack width is max_tokens_per_mb, unless packing.max_input_seq_length is set too.
experiment_name: sft              # the trainer's own keys are ignored
actor:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  mb_spec:
    max_tokens_per_mb: 4096
    n_mbs: 2
    packing_algorithm: kk
data:
