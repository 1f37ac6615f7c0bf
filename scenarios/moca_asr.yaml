# What MOCA's updates reveal of labelled and of unlabelled clips, under pruning and DP.
title: Semi-supervised speech recognition, and what it leaks
extends: moca_ablations
noise: {missing_label: 0.5}
train: {rounds: 16, batch_size: 32, evaluations: 4, moca: {supervised_rounds: 10}}
victims: {rounds: [11]}   # the first round that trains on unlabelled clips
variants:
  pruning: {defense: {name: pruning, ratio: {sweep: [0.9, 0.99]}}}
  dp_sgd:
    # The membership game leaves a speaker about 220 clips. A curriculum would void ε.
    defense: {name: dp_sgd, epsilon: 8, clip: 1.0, client_size: 220}
    train: {lr: 3.0, batch_size: 55, moca: {curriculum: none}}
attacks: [loss, fedmia, transcript]
seeds: [0, 1, 2]
