# Limits for scenario=ci_regression. Each lies well away from the figure that it guards.
rules:
  - {name: pruning blurs pictures, variant: pruned, metric: psnr, max_over_baseline: 7}
  - {name: pruning saves traffic, variant: pruned, metric: upload_bytes, max: 20000}
  - {name: noise hides pictures, variant: noised, metric: psnr, max_over_baseline: 2}
  - {name: noise hides words, variant: noised, metric: token_f1, max_over_baseline: 0.4}
  - {name: the budget holds, variant: private, metric: epsilon, max: 4}
  - {name: the sum blurs pictures, variant: summed, metric: psnr, max_over_baseline: 6}
  - {name: the sum still learns, variant: summed, metric: accuracy, min: 0.2}
