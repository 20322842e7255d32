# Fashion-MNIST, from its IDX files.
task: {name: classification, label_smoothing: 0.05}
modality: {name: image, shift: 0, flip: true}
encoder: {name: image_conv, strides: [2, 1, 2, 2]}
core: {dim: 64, rotary: false}
data: {batch_size: 128}
optimizer: {lr: 3.0e-3, matrix_lr: 8.0e-3}
trainer: {max_epochs: 12, max_time: 13m}
