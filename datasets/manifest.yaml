# Not a name: the settings that your own table starts from, as in data=my/manifest.csv.
model: {architecture: auto, hidden: 64}
train:
  clients_per_round: 10
  lr: 0.02
  server_optimizer: adam
  server_lr: 0.005
