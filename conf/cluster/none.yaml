# One runner, in this process. The other choice inherits these keys, so that they can be swept over both.
kind: none # set by the choice: cluster=none or ray
workers: null # ray: how many runners; null: one for each accelerator, or for each device.threads cores, or for each node
address: null # ray: a running cluster's HOST:PORT, or auto; null: start one on this machine, on loopback only
