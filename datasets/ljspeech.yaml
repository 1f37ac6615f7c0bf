# LJSpeech: speech recognition on one reader, whose clips are dealt out to 20 clients.
data:
  name: ljspeech
  partition: {name: iid, clients: 20}
model: {speech: facebook/wav2vec2-base-960h}
train: {clients_per_round: 10}
