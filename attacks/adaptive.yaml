# Our strongest reconstruction: it knows the defense, reads labels and words, and uses priors.
name: adaptive
prior_steps: 1400   # of training a denoiser on auxiliary data
max_guesses: 16     # records rebuilt from one upload
