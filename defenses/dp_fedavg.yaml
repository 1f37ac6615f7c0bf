# Client-level differential privacy: clip each update and add noise.
name: dp_fedavg
epsilon: 4.0    # or noise_multiplier
clip: 0.05
noise: clients  # or shared (needs secagg), or server (no protection from the server)
