# One core and one gate for spoken digits, Banking77 and Fashion-MNIST.
streams:
  fsdd: {extends: fsdd, modality: {segment_ms: 80}}
  banking77: banking77
  fashion-mnist: {extends: fashion-mnist, modality: {segment_px: 8}}
core: {dim: 128}
optimizer: {lr: 3.0e-3, matrix_lr: 4.0e-3, embedding_lr: 3.0e-2}
trainer: {max_epochs: 8, max_time: 25m}
