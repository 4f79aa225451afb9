chunked: true # split a long prompt into chunks that share their steps with running decodes
chunk_size: null # the most prompt tokens in one step; null: chosen for the device and model, and 512 on a few cores
