# MNIST's 5,000-digit subset as in the FedGen paper: 20 clients that each hold a few digits.
data:
  name: mnist5k
  partition: {name: dirichlet, alpha: 0.1, clients: 20, min_records: 8}
  image_size: 28
train: {clients_per_round: 10}
