# Record-level differential privacy: clip each record's gradient and add noise in every step.
name: dp_sgd
epsilon: 4.0    # or noise_multiplier
clip: 1.0
unit: record    # or subject
