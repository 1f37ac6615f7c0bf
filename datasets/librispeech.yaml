# LibriSpeech: speech recognition on read English, with each reader as a client.
data: {name: librispeech}
model: {speech: facebook/wav2vec2-base-960h}
train: {clients_per_round: 10}
