# FSDP2: weights, gradients and optimiser state are sharded.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_processes: 2  # over all machines; override with --num_processes
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the trainer chooses its own
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: NO_WRAP  # a head is one layer
  fsdp_reshard_after_forward: false
  fsdp_state_dict_type: SHARDED_STATE_DICT
  fsdp_cpu_ram_efficient_loading: false
