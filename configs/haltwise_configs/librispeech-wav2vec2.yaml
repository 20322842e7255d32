# Exits and a gate for each stretch of audio, on a frozen wav2vec2. Without `freeze`, the core trains under halting too.
init: facebook/wav2vec2-base-960h
freeze: [encoder, core, head]
task: {name: transcription, dropout: 0}
modality: {name: audio, segment_ms: 80, time_mask: 0}
core: {min_steps: 5, max_steps: 12, exit_ratio: 1.0}
halting: {gates: segment, max_drop: 0.01, options: {distillation: 10.0, warmup: 0, full_share: 0.7}}
data: {batch_size: 1, group_column: none, validation_share: 0.012, test_share: 0}
optimizer: {lr: 1.0e-3}
trainer: {max_time: 12m}
trace: {examples: 0, curves: false}
