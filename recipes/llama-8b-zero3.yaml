# yaml-language-server: $schema=recipe.schema.json
# A fine-tune of all of Llama 3.1 8B with ZeRO-3, on a node with 8 GPUs of 40 GB or more.
# It needs the `deepspeed` extra, HF_TOKEN with access to the model, and your chats.
#   toolkit train llama-8b-zero3 data.train=chats.jsonl
task: sft
output_dir: runs/llama-8b-zero3

model: {name: meta-llama/Llama-3.1-8B-Instruct}

data:
  train: chats.jsonl
  validation: 0.05
  sequence_length: 4096

training:
  global_batch_size: 32
  num_train_epochs: 2
  learning_rate: 1e-5
  lr_scheduler_type: cosine
  warmup_steps: 0.03
  activation_checkpointing: true
  eval_strategy: epoch

parallel: {strategy: zero3}
