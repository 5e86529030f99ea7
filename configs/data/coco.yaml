# Image captions: 10,000 for training and 10,000 for testing. The validation split is taken from
# the training file, because the test file covers different subjects.
name: coco
preparation_version: 1
lines: whole
shipped: true
