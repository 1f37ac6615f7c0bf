# Which parts of MOCA matter? Speech recognition with a tenth of the clips labelled.
title: MOCA and its ablations
# Without dev clips the last checkpoint is scored, so none from before the relabelling stands in.
data: {name: fsdd, partition: {name: natural, shards: null}, dev_fraction: 0}
model:
  speech: {name: facebook/wav2vec2-base-960h, layers: 5}
noise: {missing_label: 0.9}
train:
  optimizer: fedavg
  lr: 1.0
  rounds: 30
  clients_per_round: 1.0
  evaluations: 6
  moca: {supervised_rounds: 20}   # the base, `none`, is all of MOCA: 10 draws, ordered by rate
variants:
  supervised: {train: {moca: null}}
  one_best: {train: {moca: {hypotheses: 1, curriculum: none}}}
  fewer: {train: {moca: {draws: {sweep: [3, 5]}}}}
  uniform: {train: {moca: {sampling: uniform}}}
  no_curriculum: {train: {moca: {curriculum: none}}}
  reversed: {train: {moca: {reverse: true}}}
  uncertainty: {train: {moca: {curriculum: rate_and_uncertainty}}}
  central: {train: {optimizer: centralized}}
  all_labelled: {noise: {missing_label: 0}, train: {moca: null}}
seeds: [0, 1, 2, 3, 4]
