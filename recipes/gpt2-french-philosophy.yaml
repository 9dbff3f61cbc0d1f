# yaml-language-server: $schema=recipe.schema.json
# A small GPT-2 from scratch on French philosophy, to compare with gpt2-french-philosophy-finetune.
# It needs one GPU for a few minutes. On Turpan, from your folder in /work/formation:
#   toolkit submit gpt2-french-philosophy --site turpan
# With nanoGPT's token files, add: data.train=train.bin data.validation=val.bin
task: pretrain
output_dir: runs/gpt2-french-philosophy

model:
  architecture: gpt2
  config: {n_layer: 6, n_head: 6, n_embd: 384, n_positions: 256, resid_pdrop: 0.2, embd_pdrop: 0.2, attn_pdrop: 0.2}

tokenizer: {name: openai-community/gpt2}

data:
  train: Dorian2B/french-philosophy-10K
  validation: 0.1
  sequence_length: 256

training:
  global_batch_size: 8
  max_steps: 5000
  learning_rate: 1e-3
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr: 1e-4}
  warmup_steps: 100
  adam_beta2: 0.99
  weight_decay: 0.1
  max_grad_norm: 1.0
  eval_steps: 250
  load_best_model_at_end: true

samples: {prompts: ["La liberté"], max_new_tokens: 100, temperature: 0.8, top_k: 200}
