optimizer: muon  # or adamw
lr: null  # at its peak, from where it falls linearly to zero; default: lower for wider heads and longer runs
weight_decay: 0.1
warmup: 0.03  # as a share of the run
clip: 1.0  # the gradient's norm
clip_by_value: false  # clip each value instead
unroll: 2  # draft steps that are trained
unroll_decay: 0.8  # the weight of each step against the one before
token_weight: 1.0  # of the cross-entropy against the target's distribution
teacher_temperature: 1.0  # of that distribution
feature_weight: 6.0  # of the smooth L1 distance to the target's final state
pointing_weight: 1.0  # of the loss that keeps copying attention on repeats; see attend_to_repeats
feature_noise: 0.0  # uniform on the input features, times 512 / length
lm_head: frozen  # the target's own rows, `frozen` or `trained`; or `random` and trained
scale_inputs: true  # train on taps of unit size, and fold the scales into fc afterwards
attend_to_self: true  # start with attention that passes the newest token's embedding on
attend_to_repeats: true  # and with some that copies what followed that token earlier in the text
draft_vocab: null  # default: enough for 98.5% of the answers, up to 32,000
