# Adult: 14 census columns and two income classes, partitioned among 2,000 clients.
data:
  name: adult
  partition: {name: dirichlet, alpha: 1.0, clients: 2000}
model: {architecture: mlp}
train: {clients_per_round: 20}
