# yaml-language-server: $schema=recipe.schema.json
# The loss of shakespeare-char from as many parameters, in a fraction of the time: Muon, and a Llama with QK-norm.
# It needs a text file, such as Tiny Shakespeare from https://github.com/karpathy/char-rnn.
#   toolkit train shakespeare-char-fast data.train=tinyshakespeare.txt
task: pretrain
output_dir: runs/shakespeare-char-fast

model:
  architecture: qwen3
  config:
    num_hidden_layers: 3
    hidden_size: 144
    num_attention_heads: 3
    num_key_value_heads: 3
    head_dim: 48
    intermediate_size: 412
    max_position_embeddings: 64
    rope_parameters: {rope_type: default, rope_theta: 300.0}
    initializer_range: 0.06

tokenizer: {train: char}

data:
  train: tinyshakespeare.txt
  validation: 0.1
  sequence_length: 64

training:
  global_batch_size: 16
  max_steps: 200
  optim: muon
  muon_momentum: 0.8
  adam_beta1: 0.7
  adam_beta2: 0.9
  weight_decay: 0.1
  learning_rate: 1.5e-2
  lr_scheduler_type: warmup_stable_decay
  lr_scheduler_kwargs: {num_decay_steps: 0.9, decay_type: linear}
  warmup_steps: 5
