# yaml-language-server: $schema=recipe.schema.json
# QLoRA on Llama 3.1 8B, on one GPU of 24 GB.
# It needs the `quant` extra, HF_TOKEN with access to the model, and your chats.
#   toolkit train llama-8b-qlora data.train=chats.jsonl
task: sft
output_dir: runs/llama-8b-qlora

model: {name: meta-llama/Llama-3.1-8B-Instruct, quantization: nf4}

lora: {r: 16, lora_alpha: 32, lora_dropout: 0.05, target_modules: all-linear}

data:
  train: chats.jsonl
  validation: 0.05
  sequence_length: 2048

training:
  global_batch_size: 8
  num_train_epochs: 2
  learning_rate: 2e-4
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  activation_checkpointing: true
  eval_strategy: epoch
