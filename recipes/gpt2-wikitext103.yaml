# yaml-language-server: $schema=recipe.schema.json
# GPT-2 124M from scratch on WikiText-103, with checkpoints in S3.
# It needs a node with 8 H100s, the `s3` extra, AWS keys in the environment, and your bucket's name in S3_BUCKET.
#   toolkit train gpt2-wikitext103       (after an interruption, the same on any fresh node)
#   toolkit status --watch s3://$S3_BUCKET/gpt2-wikitext103
task: pretrain
output_dir: s3://$S3_BUCKET/gpt2-wikitext103

model:
  architecture: gpt2
  config: {n_layer: 12, n_head: 12, n_embd: 768, n_positions: 1024}

tokenizer: {name: openai-community/gpt2}

data:
  train: {path: Salesforce/wikitext, name: wikitext-103-v1, split: train}
  validation: {path: Salesforce/wikitext, name: wikitext-103-v1, split: validation}
  sequence_length: 1024

training:
  global_batch_size: 64
  num_train_epochs: 3
  # Packed, an epoch is about 1,800 steps, where one line in each row would make 28,000. The constant 5e-5 that
  # suits those would leave the model undertrained, so this has the usual schedule for batches full of text.
  learning_rate: 6e-4
  lr_scheduler_type: cosine_with_min_lr
  lr_scheduler_kwargs: {min_lr_rate: 0.1}
  warmup_steps: 0.05
  adam_beta2: 0.95
  weight_decay: 0.1
  eval_steps: 500
  save_steps: 500
  save_total_limit: 2

parallel: {strategy: ddp}
