kind: eagle3
fc_norm: false
norm_output: false
