title: Gradient pruning against reconstruction
attacks:
- name: matching
  label: dlg
  bands:
    '1': 4
  max_guesses: 16
  distance: squared
  optimizer: lbfgs
  labels: searched
  steps: 6000
  restarts: 1
  patience: 60
  step_size: 0.1
  decay: false
  boxed: false
  standardized: false
  total_variation: 0.0
- name: adaptive
  label: adaptive
  bands: null
  max_guesses: 16
  steps: null
  prior_steps: 1400
  matching_steps: null
victims:
  rounds:
  - first
  - last
  bands:
    '1': 4
    2-4: 1
    5-16: 1
    17+: 1
  subsets: false
seeds:
- 0
- 1
- 2
tune: null
report:
  examples: null
data:
  name: clipart
  root: null
  fold: 1
  modalities: null
  partition:
    name: natural
    alpha: 0.5
    clients: 20
    shards: null
    by: null
    min_records: 1
  features:
    image: pixels
    text: tokens
    video: mobilenet_v2
  tokenizer: null
  image_size: 32
  max_length: {}
  test_fraction: 0.2
  dev_fraction: 0.1
  aux_fraction: 0.15
  seed: 0
  columns: {}
  ignore: []
  tabular: []
  categorical: []
  sheet: null
  task: classification
  label_separator: null
  public_labels: false
  decimal_mark: null
model:
  architecture: multimodal
  pretrained: null
  lora: null
  frozen: []
  checkpoint: null
  buffers: upload
  fusion: attention
  dropout: 0.1
  hidden: 64
  filters:
  - 32
  - 64
  - 128
  image_filters:
  - 16
  - 32
  embedding: 32
  heads: 6
  widths:
  - 100
  - 100
  speech: null
train:
  optimizer: fedopt
  sharing: full
  aggregator:
    name: mean
    suspects: 0.3
    bound: null
  rounds: 150
  clients_per_round: 30
  client_dropout: 0.0
  weighting: uniform
  epochs: 1
  local_steps: null
  batch_size: 16
  local_optimizer: sgd
  lr: 0.02
  momentum: 0.9
  adam_betas:
  - 0.9
  - 0.999
  adam_eps: 1e-08
  weight_decay: 1e-05
  max_grad_norm: 10.0
  server_optimizer: adam
  server_lr: 0.005
  server_momentum: 0.9
  server_epsilon: 1e-05
  mu: 0.01
  absent_scale: 0.9
  fedgen:
    weight: 1.0
    decay: 1.0
    samples: 32
    teachers: mean
    diversity: 1.0
    steps: 50
    lr: 0.0003
    weight_decay: 0.01
    noise: 32
    hidden: 256
    count_budget: 0.1
  moca: null
  evaluations: 10
defense: []
noise:
  missing_modality: 0.0
  missing_per: client
  missing_label: 0.0
  label_error: 0.0
  sparsity: 0.4
poisoning: null
observer: server
membership: null
captured: null
variants:
  none:
    defense: []
  pruning:
    defense:
      name: pruning
      ratio:
        sweep:
        - 0.2
        - 0.7
        - 0.9
        - 0.99
      scope: tensor
      error_feedback: false
