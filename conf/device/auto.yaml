# The best device present. The other choices inherit these keys, so that any of them can be swept over all devices.
_target_: paddlewheel.ops.devices.open_device
_convert_: all
kind: auto # set by the choice: device=auto, cpu, cuda, xpu, hpu or portable
parallel: 1 # devices that share one model; on the CPU, its NUMA nodes, which share the threads
threads: null # for arithmetic on the CPU; null: the cores that this process may use, without hyperthreads from 8 on
isa: auto # cpu: avx512_bf16, avx512, avx2, neon_bf16, neon or generic, which give the same bits, or amx, which has its own; auto: the best; no_amx: the best but amx
tune: false # cuda: race the faster kernels that have not been proved on this kind of card; the winners are kept for later jobs that set it
place: null # xpu, hpu, portable: the Paddle place, such as xpu:1; null: the first of its kind
memory_gib: null # xpu, hpu, portable: the device's memory; null: ask the device, or 90 on hpu, which cannot say
pad: null # xpu, hpu, portable: pad each step to the buckets, and run them all in warm-up; null: on hpu only
buckets:
  tokens: [8, 32, 128, 256, 512, 1024, 2048] # in a step
  sequences: [8, 32, 64, 128] # in a step, where a long prompt counts as one for every 16 of its tokens
  blocks: [8, 32] # of the cache, read at a time; a longer context takes several passes
