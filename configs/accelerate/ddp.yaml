# Every process holds the whole head and optimiser. Also for capture. With no GPU, the processes run on the CPU.
# On several machines, add: --num_machines N --machine_rank R --main_process_ip A --main_process_port P
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2  # over all machines; override with --num_processes
num_machines: 1
machine_rank: 0
rdzv_backend: static
same_network: true
mixed_precision: "no"  # the trainer chooses its own
