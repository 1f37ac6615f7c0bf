# The words of one labelled or unlabelled clip, from a speech recognizer's update.
name: transcript
shadows: 256
clips: 32
