# yaml-language-server: $schema=recipe.schema.json
# A small Llama learns the style of Python's manual. It takes about a minute on 2 cores and needs no network.
#   toolkit train demo
# The same on your own text:
#   toolkit train demo data.train=my-text.txt output_dir=runs/my-text
task: pretrain
output_dir: runs/demo

model:
  architecture: llama
  config: {num_hidden_layers: 2, num_attention_heads: 4, hidden_size: 128, intermediate_size: 384}

tokenizer: {train: bpe, vocab_size: 1024}

data:
  train: toolkit.bundled.demo:python_manual
  validation: 0.05
  sequence_length: 64

training:
  global_batch_size: 16
  max_steps: 600
  learning_rate: 4e-3
  lr_scheduler_type: cosine
  warmup_steps: 0.05
  weight_decay: 0.1
  logging_steps: 25
  eval_steps: 200

samples: {prompts: ["The "], max_new_tokens: 100, temperature: 0.7}
