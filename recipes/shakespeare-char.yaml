# yaml-language-server: $schema=recipe.schema.json
# A character-level GPT-2 with nanoGPT's CPU settings. It takes a few minutes on 2 cores.
# It needs a text file, such as Tiny Shakespeare from https://github.com/karpathy/char-rnn.
#   toolkit train shakespeare-char data.train=tinyshakespeare.txt
task: pretrain
output_dir: runs/shakespeare-char

model:
  architecture: gpt2
  config: {n_layer: 4, n_head: 4, n_embd: 128, n_positions: 64, resid_pdrop: 0, embd_pdrop: 0, attn_pdrop: 0}

tokenizer: {train: char}

data:
  train: tinyshakespeare.txt
  validation: 0.1
  sequence_length: 64

training:
  global_batch_size: 12
  max_steps: 2000
  learning_rate: 1e-3
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr: 1e-4}
  warmup_steps: 100
  adam_beta1: 0.9
  adam_beta2: 0.99
  weight_decay: 0.1
  max_grad_norm: 1.0
  logging_steps: 50
  eval_steps: 500
