# yaml-language-server: $schema=recipe.schema.json
# GPT-2 124M from scratch with Muon, on 2.6 billion tokens of FineWeb-Edu. It needs a GPU, and is best on 8.
# Its settings are the customary ones for Muon at this size; they have not been swept on a GPU.
#   toolkit train gpt2-124m-fast
task: pretrain
output_dir: runs/gpt2-124m-fast

model:
  architecture: gpt2
  config: {n_layer: 12, n_head: 12, n_embd: 768, n_positions: 1024, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}

tokenizer: {name: openai-community/gpt2}

data:
  train: {path: HuggingFaceFW/fineweb-edu, name: sample-10BT}
  validation: 0.001
  sequence_length: 1024

training:
  global_batch_size: 512
  max_steps: 5000
  optim: muon
  learning_rate: 3e-3
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 0.4, decay_type: linear}
  warmup_steps: 100
  adam_beta2: 0.95
  weight_decay: 0.1
  eval_steps: 250
