"""FedGen (Zhu, Hong and Zhou, 2021): clients also train on features that the server generates."""
