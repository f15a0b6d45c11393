# One file for the compose file's workers and its trainer, which has no /data to read.
data:
  sources: /data/demo
packing:
  max_input_seq_length: 1024
  overlong: truncate
loader:
  batch_size: 8
service:
  urls: [http://worker-a:8750, http://worker-b:8750]
