# EAGLE-3 as published, which is meant for hundreds of thousands of conversations.
defaults:
  - default
  - _self_

optimizer: adamw
lr: 5.0e-5
weight_decay: 0.0
clip: 0.5
unroll: 7
feature_weight: 0.0
lm_head: random
scale_inputs: false
attend_to_self: false
attend_to_repeats: false
draft_vocab: 32000
teacher_temperature: 1.0
pointing_weight: 0.0
