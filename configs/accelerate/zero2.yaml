# DeepSpeed ZeRO-2: gradients and optimiser state are sharded. It needs the deepspeed extra, and trains with AdamW.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_processes: 2  # over all machines; override with --num_processes
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the trainer chooses its own
deepspeed_config:
  zero_stage: 2
  gradient_accumulation_steps: 1  # the trainer accumulates by tokens
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
