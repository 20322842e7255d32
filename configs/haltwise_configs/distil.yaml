# Teaches the exits and the gate of --init from inputs without labels. Its answers at full depth stay as they are.
freeze: [encoder, core, head]
data: {labels: model, batch_size: 32, test_share: 0}
halting: {max_drop: 0.01, options: {distillation: 1.0, warmup: 0, full_share: 1.0}}
trainer: {max_epochs: 20, max_time: 10m}
trace: {curves: false}
